"""Which torch bootstrap.py installs on a described machine, and how it starts the scripts."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from helpers import ROOT, SCRIPTS


def build_for(system, nvidia_smi=None, python=(3, 12), macos="15.1", chip="arm64"):
    torch_build = runpy.run_path(str(SCRIPTS / "bootstrap.py"))["torch_build"]
    torch_build.__globals__.update(
        sys=SimpleNamespace(**vars(sys) | {"platform": system, "version_info": python}),
        os=SimpleNamespace(name="nt" if system == "win32" else "posix"),
        shutil=SimpleNamespace(which=lambda name: nvidia_smi),
        platform=SimpleNamespace(mac_ver=lambda: (macos,), machine=lambda: chip),
        run_quietly=lambda command: (0, nvidia_smi),
    )
    return torch_build()


@pytest.mark.parametrize(
    ("nvidia_smi", "on_linux", "on_windows", "warning"),
    [
        (None, "cpu", "pypi", ""),
        ("7.5, 580.65.06", "pypi", "cu130", ""),
        ("7.5, 550.54.15", "cu126", "cu126", ""),
        ("6.1, 580.65.06", "cu126", "cu126", ""),
        ("8.9, 590.1\n7.0, 590.1", "cu126", "cu126", ""),
        ("12.0, 565.77", "pypi", "cu130", "driver 580"),
        ("3.7, 535.1", "cpu", "pypi", "this old"),
        ('Field "compute_cap" is not a valid field to query.', "cpu", "pypi", "Update it"),
    ],
)
def test_the_build_suits_the_card_and_the_driver(nvidia_smi, on_linux, on_windows, warning, capsys):
    assert [build_for(system, nvidia_smi) for system in ("linux", "win32")] == [
        on_linux,
        on_windows,
    ]
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)


@pytest.mark.parametrize("nvidia_smi", ["12.0, 570.86", "10.0, 575.57\n8.9, 575.57"])
def test_a_blackwell_card_runs_on_a_driver_for_cuda_12(nvidia_smi, capsys):
    assert build_for("linux", nvidia_smi) == "cu129" and not capsys.readouterr().err
    assert build_for("win32", nvidia_smi) == "cu130" and "driver 580" in capsys.readouterr().err
    assert build_for("linux", "12.0, 580.65") == "pypi"


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        ({"system": "linux", "nvidia_smi": "6.1, 580.1", "python": (3, 15)}, "Python 3.14"),
        ({"system": "darwin", "macos": "14.6", "python": (3, 15)}, "Python 3.14"),
        ({"system": "darwin", "macos": "13.2"}, "macOS 14"),
        ({"system": "darwin", "chip": "x86_64"}, "Intel"),
    ],
)
def test_a_machine_that_has_no_torch_is_told_what_to_do(machine, remedy):
    with pytest.raises(SystemExit, match=remedy):
        build_for(**machine)


@pytest.mark.parametrize("system", ["linux", "win32", "darwin"])
@pytest.mark.parametrize("minor", range(10, 16))
def test_each_python_gets_one_torch_that_was_built_for_it(minor, system):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    machine = {"python_version": f"3.{minor}", "sys_platform": system}
    pins = [Requirement(line) for line in lines if line.startswith("torch")]
    [[pin]] = [pin.specifier for pin in pins if pin.marker.evaluate(machine)]
    release = int(pin.version.split(".")[1])
    assert release >= (15 if minor == 15 else 14 if system == "darwin" else 11)
    assert minor == 15 or release <= 14  # the last with a CUDA 12.6 build, and for macOS 14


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
    argv = ["bootstrap.py", "train", "--data", "my text.txt"]

    def record(command, **options):
        commands.append(command)
        python.touch()
        return 0

    def execv(program, command):
        sys.exit(record(command))

    fakes = {
        "run_quietly": lambda command: (record(command), "8.9, 591.44\n"),
        "shutil": type("shutil", (), {"which": staticmethod(lambda name: name)}),
        "VENV": tmp_path,
        "sys": SimpleNamespace(**vars(sys) | {"platform": "linux", "argv": argv}),
        "PYTHON": python,
        "os": type("os", (), {"name": system, "execv": staticmethod(execv)}),
        "signal": type("signal", (), {"SIGINT": 2, "signal": staticmethod(lambda *_: None)}),
    }
    for name, fake in fakes.items():
        monkeypatch.setitem(main.__globals__, name, fake)
    monkeypatch.setattr(subprocess, "call", record)
    for _ in range(2):
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0
    assert sum("venv" in command for command in commands) == 1
    assert sum("install" in command for command in commands) == (2 if system == "nt" else 1)
    assert any(word.endswith("/cu130") for words in commands for word in words) == (system == "nt")
    assert commands[-1][1].endswith("01_opt_single_gpu.py") and commands[-1][3] == "my text.txt"
