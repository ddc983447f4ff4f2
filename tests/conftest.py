import gc
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import processors
import smoke_table
from several import skip_closing_extras

if importlib.util.find_spec("hypothesis"):  # the smoke tests need only pytest
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=60, database=None
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "run every test as if on this kind of processor"
    parser.addoption("--cpu", choices=processors.KINDS, default=processors.PLAIN, help=text)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_cpu"):
        metafunc.parametrize("processor", processors.KINDS, indirect=True)


def pytest_collection_modifyitems(config, items):
    """The tests marked `release` run only if the command names that mark, or their file."""
    if config.args_source is not config.ArgsSource.ARGS and "release" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("release")])
        items[:] = [item for item in items if not item.get_closest_marker("release")]


def pytest_collection_finish():
    gc.freeze()  # startup/sitecustomize.py says why
    gc.set_threshold(100_000)


def pytest_terminal_summary(terminalreporter):
    if table := smoke_table.from_reports(terminalreporter.stats):
        terminalreporter.write_line(f"\n{table}\n")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test has its own folder and cache, and one thread, as two tests run at a time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTSPEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", False)  # or each process compiles common/ anew
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), os.pathsep)
    if os.name == "nt":
        monkeypatch.setenv("USE_LIBUV", "0")
    if "unabridged" not in request.keywords:
        skip_closing_extras(monkeypatch.setattr)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def processor(isolated, monkeypatch, request):
    """Tests see a described processor, so that they make the same choices on every machine."""
    kind = getattr(request, "param", request.config.getoption("--cpu"))
    return processors.describe(None if "real_cpu" in request.keywords else kind, monkeypatch)


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    from common.text.tokenizer import load_tokenizer

    return load_tokenizer("gpt2")


@pytest.fixture
def started(monkeypatch):
    """An experiment's runs, which start in this process to save loading torch for each."""
    import gptspeed.common.commands.many_runs
    from common.commands import forecast, many_runs
    from helpers import call

    def run(words, **options):
        done = call(*words[1:])
        return SimpleNamespace(returncode=done.code, stdout=done.out, stderr=done.err)

    def popen(words, env, stdout, stderr):
        runs.append(words)
        done = run(words)
        stdout.write((done.stdout + done.stderr).encode())
        return SimpleNamespace(returncode=done.returncode, poll=lambda: done.returncode)

    runs = []
    monkeypatch.setattr(forecast, "TRIAL_SECONDS", 0)
    for module in (many_runs, gptspeed.common.commands.many_runs):
        monkeypatch.setattr(module, "subprocess", SimpleNamespace(run=run, Popen=popen))
    return runs
