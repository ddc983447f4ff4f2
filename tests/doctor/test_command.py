"""scripts/doctor.py, around scripts that save, fail, hang, fork or have several ranks."""

from pathlib import Path

import pytest
import torch

from forked import run_ranks
from helpers import FSDP, SCRIPTS, SLIGHT, TUNED, Result, call, posix_only, spawn
from patients import DOCTOR, FAULTS, autocast, command, lines_of, marked_lines, read_report, write

pytestmark = pytest.mark.slow
SAVES = """torch.save(model.state_dict(), "old.pt"); torch.save({}, "new.pt")
    with open("old.bin", "wb") as file: torch.save({}, file)
    with open("opened.pt", "wb") as file: torch.save({}, file); os.fsync(file.fileno())
    torch.save({}, "part"); os.replace("part", "old.pt"); shutil.rmtree("kept")
    save_file(model.state_dict(), "old.safetensors"); open("log.txt", "w").write("a log")"""


def test_the_script_runs_as_main_with_its_own_flags_and_no_checkpoint_changes():
    Path("kept").mkdir()
    old = [Path(name) for name in ("old.pt", "old.bin", "old.safetensors", "kept/step_1.bin")]
    for path in old:
        torch.save({"precious": 1}, path)
    before = [path.read_bytes() for path in old]
    Path("common.py").write_text("OWNER = 'the reader'")
    top = "import atexit, common, shutil\nfrom safetensors.torch import save_file\n"
    top += "print(__name__, sys.argv[1:], common.OWNER); atexit.register(torch.save, {}, 'old.pt')"
    script = write(top=top, after=SAVES, end="torch.load('new.pt')")
    out = command(script, "--json", "mine", "--help").ok().out
    assert "__main__ ['--json', 'mine', '--help'] the reader" in out
    assert [path.read_bytes() for path in old] == before
    assert [name for name in ("new.pt", "opened.pt", "log.txt") if Path(name).exists()] == [
        "log.txt"
    ]
    assert "skipped (old.pt, new.pt, old.bin)" in out and "ended before the doctor had" in out


def test_a_script_that_fails_shows_its_own_traceback():
    result = command(write(after="if step == 1: model(x.T)  # here"))
    assert result.code == 1 and f'patient.py", line {marked_lines()[0]}' in result.err
    assert "shapes cannot be multiplied" in result.err and "front.py" not in result.err


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"steps": 0}, ["ended without an optimizer step"]),
        ({"batch": "time.sleep(999)"}, ["within 2 seconds", "patient.py:13", "--seconds"]),
        ({"top": "torch.save({}, 'ids.pt'); torch.load('ids.pt')"}, ["ids.pt", "skipped"]),
        ({"top": "torch.multiprocessing.spawn(print)"}, ["torchrun"]),
    ],
)
def test_a_script_with_no_step_gets_a_clear_message(parts, words):
    command(write(**parts), seconds=2).refused(*words)


def test_wrong_arguments_are_refused():
    call(DOCTOR, "missing.py").refused("no script at", "missing.py")
    call(DOCTOR, "--json", "nowhere/report.json", write()).refused("--json", "folder")
    call(DOCTOR, "--seconds", "0", write()).refused("--seconds")


def test_the_installed_names_lead_to_it():
    Path("cell.py").write_text(
        f"import gptspeed, runpy\nwith gptspeed.doctor(): runpy.run_path({write()!r})"
    )
    cli = str(SCRIPTS / "cli.py")
    assert "watched 4 steps" in Result(*run_ranks([cli, "doctor", "patient.py"], 1, {})).ok().out
    assert "watched 4 steps" in Result(*run_ranks(["cell.py"], 1, {})).ok().out


def test_a_script_that_catches_everything_is_stopped_all_the_same():
    update = "try: loss.backward(); optimizer.step()\n    except BaseException: pass"
    assert "ended by force" in command(write(update=update, steps=10**9)).ok().out


def test_a_thread_that_the_script_left_running_does_not_keep_it_alive():
    top = "import threading; threading.Thread(target=time.sleep, args=(999,)).start()"
    command(write(top=top)).ok()


@posix_only
def test_a_compiled_model_and_update_with_loader_workers_are_seen_into():
    top = "loader = torch.utils.data.DataLoader(torch.ones(2, 300, 32), None, num_workers=1, "
    top += "multiprocessing_context='fork')"
    setup = "model = torch.compile(model, backend='eager')"
    parts = autocast("bfloat16", '"xpu"', "  # here") | {"batch": "x = next(iter(loader))"}
    update = "loss.backward(); torch.compile(optimizer.step, backend='eager')()"
    command(write(top=top, setup=setup, update=update, steps=6, **parts)).ok()
    assert lines_of(read_report(), *FAULTS) == [("dead_autocast", *marked_lines())]


def test_a_remedy_that_fails_is_a_note_and_not_the_scripts_fault():
    top = "import torch._dynamo\ntorch.compile = lambda _: lambda *args: 1 / 0"
    out = command(write(top=top, steps=999), seconds=90).ok().out
    assert "failed with compile on: division by zero" in out


@pytest.mark.parametrize(("script", "ranks"), [(TUNED, 1), (FSDP, 2)], ids=["01", "03"])
def test_our_own_script_has_no_fault(script, ranks):
    command(script, *SLIGHT, "--steps", 8, "--out", "run", ranks=ranks, seconds=300).ok()
    report = read_report()
    assert report["steps"] == 8 and lines_of(report, *FAULTS) == []
    assert report["skipped_saves"] and not Path("run", "checkpoint.pt").exists()


def test_under_torchrun_one_rank_reports_and_none_hangs():
    setup = "torch.distributed.init_process_group('gloo')\n"
    setup += "model = nn.parallel.DistributedDataParallel(model)"
    after = "time.sleep(0.01 * (step % 3) * torch.distributed.get_rank())"
    script = write(
        setup=setup, after=after, optimizer="torch.optim.Adam(model.parameters())", steps=999
    )
    out = spawn(DOCTOR, "--json", "report.json", script, ranks=2).ok().out
    assert out.count("WHAT TO DO") == 1
    assert "unfused_optimizer" in [remedy["name"] for remedy in read_report()["remedies"]]
