"""The wheel, installed outside the checkout, and the notebook."""

import json
import os
import runpy
import shutil
import site
import sys
from pathlib import Path

import pytest

from common import __version__
from common.commands.launcher import launch_without_torchrun
from forked import run_ranks
from helpers import (
    DDP,
    ROOT,
    SCRIPTS,
    SLIGHT,
    TUNED,
    Result,
    call,
    finish,
    losses,
    start,
    write_story,
)

pytestmark = [pytest.mark.slow, pytest.mark.release]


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

    def forked(*words):
        """The same program, in a process that has already imported torch."""
        Path("launch.py").write_text(
            f"import runpy, sys\nsys.path[:] = {[str(package.parent), *outside_the_clone]}\n"
            "assert 'common' not in sys.modules\n"
            f"runpy.run_path({str(programs / 'gptspeed')!r}, run_name='__main__')"
        )
        return Result(*run_ranks(["launch.py", *map(str, words)], 1, {}))

    outside_the_clone = [p for p in sys.path if "site-packages" in p or not p.startswith(str(ROOT))]
    quickly = gptspeed if os.name == "nt" else forked
    gptspeed("train", *SLIGHT, "--steps", 3, "--out", "one").ok()
    assert "2 ranks" in gptspeed("ddp", "-n", 2, *SLIGHT, "--steps", 3, "--out", "two").ok().out
    assert losses("two") == pytest.approx(losses("one"), abs=1e-4)
    quickly("orig", "--steps", 0).refused("at least 1")
    assert quickly("sample", "--model", "one", "--prompt", "Hi").ok().out.startswith("Hi")
    quickly("chat", "--model", "missing", "--prompt", "Hi").refused("missing")
    score = quickly("evaluate", "--model", "one", "--data", write_story(), "--json").ok()
    assert json.loads(score.out)["tokens"] == Path("story.txt").stat().st_size - 1
    quickly("convert", "--model", "one", "--to", "hf", "--out", "hf").ok()
    quickly("plot", "one", "two").ok()
    shipped = ["--config", "gpt2-124m", "--data", "story.txt", "--val-tokens", 9]
    shipped += ["--simulate", "T4", "--context-length", 64]
    assert "18,865 steps" in quickly("plan", *shipped).ok().out
    quickly("ladder", "--device", "cpu", "--tokenizer", "nowhere").refused("vocab.json")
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


def test_the_notebook_runs(monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("GPTSPEED_REPOSITORY", str(ROOT))
    monkeypatch.setenv("GPTSPEED_MINUTES", "0.01")
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=400).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    assert any(output.get("text", "").startswith("The ") for output in outputs)
