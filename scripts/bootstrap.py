"""Set up .venv with the tested versions, then train or test. Needs nothing but Python.

python scripts/bootstrap.py train [ARGS]    runs 01_opt_single_gpu.py
python scripts/bootstrap.py test [ARGS]     runs pytest
"""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(name: str, *options: str) -> None:
    """Install one requirements file, unless this very version of it is installed."""
    requirements, pins = ROOT / name, ROOT / "constraints.txt"
    wanted = hashlib.sha256(requirements.read_bytes() + pins.read_bytes()).hexdigest()
    stamp = VENV / f"{name}.installed"
    if stamp.exists() and stamp.read_text(encoding="ascii") == wanted:
        return
    print(f"Installing {name} into {VENV}. This happens once.", file=sys.stderr, flush=True)
    pip = [str(PYTHON), "-m", "pip", "install", "-r", str(requirements), "-c", str(pins), *options]
    status, output = run_quietly([*pip, *cuda_index()])
    if status:
        sys.exit(
            f"{output}\nerror: pip could not install the packages (see above). Check the network "
            "and the free disk space, and that torch has a build for this Python; then run this "
            "again."
        )
    stamp.write_text(wanted, encoding="ascii")


def run_quietly(command: list[str]) -> tuple[int, str]:
    """Show only what pip is busy with, on one line. Returns its status and all that it said."""
    lines, live = [], sys.stderr.isatty()
    pipes: dict = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as pip:
        for line in pip.stdout or ():
            lines.append(line)
            brief = " ".join(line.split())[:70]
            if live and brief.startswith(("Collecting", "Downloading", "Installing")):
                print(f"\r  {brief:<70}", end="", file=sys.stderr, flush=True)
            elif brief.startswith("Installing"):
                print("  Downloaded; unpacking.", file=sys.stderr, flush=True)
    if live:
        print(f"\r{'':<72}\r", end="", file=sys.stderr)
    return pip.returncode, "".join(lines)


def cuda_index() -> list[str]:
    """PyPI's torch for Windows has no CUDA. Beside an NVIDIA card, take PyTorch's own build."""
    if os.name != "nt" or not shutil.which("nvidia-smi"):
        return []
    status, answer = run_quietly(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    capabilities = [float(number) for number in re.findall(r"^\d+\.\d+", answer, re.MULTILINE)]
    recent = not status and min(capabilities, default=0) >= 7.5  # CUDA 13 has dropped the others
    return [
        "--extra-index-url",
        f"https://download.pytorch.org/whl/{'cu130' if recent else 'cu126'}",
    ]


def make_venv() -> None:
    has_pip = [str(PYTHON), "-c", "import pip"]
    if PYTHON.exists() and subprocess.call(has_pip, stderr=subprocess.DEVNULL) == 0:
        return
    for stamp in VENV.glob("*.installed"):
        stamp.unlink()
    if subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit(
            f"error: could not create {VENV}. Delete it if it exists. On Debian or Ubuntu, "
            "install python3-venv."
        )


def main() -> None:
    action, *words = sys.argv[1:] or [""]
    if action in ("-h", "--help"):
        print(__doc__)
        return
    if action not in ("train", "test"):
        sys.exit(f"error: say train or test.\n\n{__doc__}")
    if sys.version_info < (3, 10):  # noqa: UP036 (any Python may be the one that starts this)
        sys.exit(
            f"error: gptspeed needs Python 3.10 or newer, and this is {sys.version.split()[0]}."
        )
    make_venv()
    install("requirements.txt")
    if action == "train":
        command = [str(PYTHON), str(ROOT / "ch05_training_speed" / "01_opt_single_gpu.py"), *words]
    else:
        install("requirements-dev.txt")
        install("requirements-no-deps.txt", "--no-deps", "--ignore-requires-python")
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", "-n", "2", *words]
    if os.name != "nt":
        os.execv(PYTHON, command)  # Ctrl-C and SIGTERM then reach the script itself
    signal.signal(signal.SIGINT, lambda *_: None)  # Windows sends Ctrl-C to the child as well
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
