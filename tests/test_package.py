"""The wheel, installed outside the checkout, and the bootstrap script."""

import json
import os
import runpy
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from common import __version__
from common.run.launcher import launch_without_torchrun
from helpers import (
    DDP,
    QUICK,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    call,
    finish,
    losses,
    start,
    write_story,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment that holds the wheel, and borrows its dependencies from this one."""
    home = tmp_path_factory.mktemp("wheel")
    junk = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, home / "source", ignore=junk)
    finish(start([sys.executable, "-m", "build", "--wheel", "-o", home, home / "source"])).ok()
    finish(start([sys.executable, "-m", "venv", "--without-pip", home / "env"])).ok()
    programs = home / "env" / ("Scripts" if os.name == "nt" else "bin")
    python = shutil.which("python", path=programs)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--compile"]
    finish(start([*pip, *home.glob("*.whl")])).ok()
    [package] = (home / "env").rglob("site-packages/gptspeed")
    package.with_name("borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return programs, package


def test_the_installed_command_does_every_job(installed):
    programs, package = installed
    before = sorted(package.rglob("*"))

    def gptspeed(*words):
        return finish(start([programs / "gptspeed", *words]))

    gptspeed("train", *QUICK, "--steps", 3, "--out", "one").ok()
    assert "2 rank(s)" in gptspeed("ddp", "-n", 2, *QUICK, "--steps", 3, "--out", "two").ok().out
    assert losses("two") == pytest.approx(losses("one"), abs=1e-4)
    gptspeed("orig", "--steps", 0).refused("at least 1")
    assert gptspeed("sample", "--model", "one", "--prompt", "Hi").ok().out.startswith("Hi")
    score = gptspeed("evaluate", "--model", "one", "--data", write_story(), "--json").ok()
    assert json.loads(score.out)["tokens"] == Path("story.txt").stat().st_size - 1
    gptspeed("convert", "--model", "one", "--to", "hf", "--out", "hf").ok()
    gptspeed("plot", "one", "two").ok()
    shipped = [
        "--config",
        "gpt2-124m",
        "--data",
        "story.txt",
        "--val-tokens",
        9,
        "--simulate",
        "T4",
    ]
    assert "18,865 steps" in gptspeed("plan", *shipped, "--context-length", 64).ok().out
    gptspeed("ladder", "--device", "cpu", "--tokenizer", "nowhere").refused("vocab.json")
    gptspeed("trian").refused("train")
    assert sorted(package.rglob("*")) == before


def test_help_and_version_do_not_load_torch(installed):
    command = installed[0] / "gptspeed"
    assert finish(start([command, "--version"])).ok().out.split() == ["gptspeed", __version__]
    for name in runpy.run_path(str(SCRIPTS / "cli.py"))["COMMANDS"]:
        result = finish(start([command, name, "--help"], {"PYTHONPROFILEIMPORTTIME": "1"})).ok()
        assert "default" in result.out or name == "convert"
        assert " argparse" in result.err and " torch" not in result.err


def test_the_library_is_importable_and_typed(installed):
    programs, package = installed
    assert not package.with_name("common").exists()
    Path("use.py").write_text(
        "from gptspeed.common.precision import choose_precision, detect_hardware\n"
        "tf32: bool = choose_precision(detect_hardware('cpu'), 'fp32').tf32\n"
    )
    finish(start([programs / "python", "use.py"])).ok()
    Path("use.py").write_text(Path("use.py").read_text().replace("tf32: bool", "tf32: str"))
    Path("mypy.ini").write_text("[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n")
    checker = [sys.executable, "-m", "mypy", "--python-executable", programs / "python", "use.py"]
    assert 'expression has type "bool"' in finish(start(checker)).out


def test_installed_there_is_one_library_and_no_top_level_common(installed):
    Path("use.py").write_text("""
import sys
path = list(sys.path)
import gptspeed, gptspeed.bench.launch, gptspeed.common.errors
assert gptspeed.UserError is gptspeed.common.errors.UserError
result = gptspeed.train(tokenizer="bytes", context_length=8, dry_run=True, device="cpu")
assert gptspeed.load(result.folder).generate("Hi", 2).startswith("Hi")
assert not {"common", "bench", "scripts"} & sys.modules.keys()
assert not [entry for entry in sys.path if entry.endswith("gptspeed")]
""")
    finish(start([installed[0] / "python", "use.py"])).ok()


def test_ranks_start_without_torchrun_as_they_must_on_windows():
    call(TUNED, *SLIGHT, "--steps", 2, "--out", "one").ok()
    words = [str(word) for word in (DDP, *SLIGHT, "--steps", 2, "--out", "two")]
    assert launch_without_torchrun(2, words) == 0
    assert losses("two") == pytest.approx(losses("one"), abs=1e-4)


def test_bootstrap_shows_pips_output_only_when_it_fails(monkeypatch, tmp_path, capfd):
    install = runpy.run_path(str(SCRIPTS / "bootstrap.py"))["install"]
    monkeypatch.setitem(install.__globals__, "VENV", tmp_path)
    monkeypatch.setitem(install.__globals__, "PYTHON", sys.executable)
    Path("pip.py").write_text("import sys; print('chatter'); sys.exit('--fail' in sys.argv)")
    with pytest.raises(SystemExit, match="chatter"):
        install("requirements.txt", "--fail")
    install("requirements.txt")
    assert "chatter" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("system", ["posix", "nt"])
def test_bootstrap_installs_once_and_passes_arguments_on(system, monkeypatch, tmp_path):
    main = runpy.run_path(str(SCRIPTS / "bootstrap.py"))["main"]
    python, commands = tmp_path / "python", []

    def record(command, **options):
        commands.append(command)
        python.touch()
        return 0

    def execv(program, command):
        sys.exit(record(command))

    fakes = {
        "run_quietly": lambda command: (record(command), "8.9\n"),
        "shutil": type("shutil", (), {"which": staticmethod(lambda name: name)}),
        "VENV": tmp_path,
        "PYTHON": python,
        "os": type("os", (), {"name": system, "execv": staticmethod(execv)}),
        "signal": type("signal", (), {"SIGINT": 2, "signal": staticmethod(lambda *_: None)}),
    }
    for name, fake in fakes.items():
        monkeypatch.setitem(main.__globals__, name, fake)
    monkeypatch.setattr(subprocess, "call", record)
    monkeypatch.setattr(sys, "argv", ["bootstrap.py", "train", "--data", "my text.txt"])
    for _ in range(2):
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0
    assert sum("venv" in command for command in commands) == 1
    assert sum("install" in command for command in commands) == 1
    assert any(word.endswith("/cu130") for words in commands for word in words) == (system == "nt")
    assert commands[-1][1].endswith("01_opt_single_gpu.py") and commands[-1][3] == "my text.txt"
