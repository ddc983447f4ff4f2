"""Set up .venv with the torch that suits this machine, then train or test. Needs only Python.

python scripts/bootstrap.py train [ARGS]    runs 01_opt_single_gpu.py
python scripts/bootstrap.py smoke [ARGS]    checks this machine in a minute or two, with no network
python scripts/bootstrap.py test [ARGS]     runs the tests; with -m release, those of a release
"""

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH_BUILDS = "https://download.pytorch.org/whl/"


def install(name: str, *options: str) -> None:
    """Install one requirements file, unless this very version of it is installed."""
    torch_stamp = VENV / "torch.installed"  # another build of torch needs other packages
    request = b"".join(file.read_bytes() for file in (ROOT / name, torch_stamp) if file.exists())
    pip_install(name, request, "-r", str(ROOT / name), *options)


def pip_install(name: str, request: bytes, *words: str, if_it_fails: str = "") -> None:
    """A file in .venv remembers each request that succeeded. A failure ends the program, unless
    there is a warning to give in its place."""
    pins, stamp = ROOT / "constraints.txt", VENV / f"{name}.installed"
    wanted = hashlib.sha256(request + pins.read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text(encoding="ascii") == wanted:
        return
    print(f"Installing {name} into {VENV}. This happens once.", file=sys.stderr, flush=True)
    status, output = run_quietly([str(PYTHON), "-m", "pip", "install", "-c", str(pins), *words])
    if not status:
        stamp.write_text(wanted, encoding="ascii")
    elif if_it_fails:
        warn(if_it_fails)
    else:
        sys.exit(
            f"{output}\nerror: pip could not install {name}. Check the network and the free disk "
            "space, then run this again. If pip finds no torch, use the Python before this one."
        )


def install_torch() -> None:
    """PyPI has one build of torch for each system. The others are on PyTorch's own index."""
    build = torch_build()
    if build == "pypi":
        return  # requirements.txt brings it
    if build == "cpu" and (VENV / "requirements.txt.installed").exists():
        return  # every build runs on a CPU, and a card that is out of sight today may come back
    words = ["--index-url", TORCH_BUILDS + build, "--retries", "1", "--timeout", "20"]
    words += ["--no-deps", "--force-reinstall", "torch"]
    warning = "torch's small CPU build cannot be fetched, so this takes PyPI's: several GB."
    pip_install("torch", build.encode(), *words, if_it_fails=warning if build == "cpu" else "")


def torch_build() -> str:
    """The build for this system, card and driver: cpu, cuNNN, or pypi for PyPI's own."""
    if sys.platform == "darwin":
        check_mac()
        return "pypi"
    on_windows = os.name == "nt"  # there PyPI's build is for the CPU; on Linux it is for CUDA 13
    cuda = cuda_version() if shutil.which("nvidia-smi") else ""
    if cuda == "cu130":
        return cuda if on_windows else "pypi"
    return cuda or ("pypi" if on_windows else "cpu")


def cuda_version() -> str:
    """The newest CUDA that every card and the driver can run, or "" if none of torch's can."""
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    cards = re.findall(r"^(\d+\.\d+), *(\d+)", run_quietly(query)[1], re.MULTILINE)
    capabilities = [float(capability) for capability, _ in cards]
    driver = min((int(version) for _, version in cards), default=0)
    if not cards or driver < 525:
        warn("NVIDIA's driver does not answer, or is older than 525. Update it to use the GPU.")
        return ""
    if min(capabilities) < 5.0:
        warn("torch has no build for an NVIDIA card this old, so training will use the CPU.")
        return ""
    if min(capabilities) >= 7.5 and driver >= 580:
        return "cu130"
    if max(capabilities) >= 10.0:  # CUDA 12.6 is older than these cards
        if 570 <= driver < 580 and os.name != "nt" and sys.version_info < (3, 15):
            return "cu129"  # built for Linux only
        if driver < 580:
            warn(f"torch can use this card only with driver 580 or later, and yours is {driver}.")
        return "cu130"
    if sys.version_info >= (3, 15):
        other_way = ", or update the driver to 580 or later" if min(capabilities) >= 7.5 else ""
        sys.exit(
            "error: this card or its driver needs torch's CUDA 12.6 build, and there is none for "
            f"Python 3.15 or later. Delete {VENV} and run this with Python 3.14{other_way}."
        )
    return "cu126"


def check_mac() -> None:
    macos = int(platform.mac_ver()[0].partition(".")[0] or 99)
    if platform.machine() != "arm64":
        sys.exit(
            "error: torch has no recent build for Intel Macs. If yours has Apple's chip, this "
            "Python was built for Intel's: install the one from python.org. Otherwise use "
            "notebooks/quickstart.ipynb on Colab."
        )
    if macos < 14:
        sys.exit(f"error: torch needs macOS 14 or later, and this is macOS {macos}. Update it.")
    if macos < 15 and sys.version_info >= (3, 15):
        sys.exit(
            "error: the torch for Python 3.15 can use Apple's GPU only from macOS 15. Update "
            f"macOS, or delete {VENV} and run this with Python 3.14."
        )


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)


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


def make_venv() -> None:
    has_pip = [str(PYTHON), "-c", "import pip"]
    if PYTHON.exists() and subprocess.call(has_pip, stderr=subprocess.DEVNULL) == 0:
        return
    for stamp in VENV.glob("*.installed"):
        stamp.unlink()
    if subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit(f"error: cannot create {VENV}. Delete it. Debian and Ubuntu need python3-venv.")


def main() -> None:
    action, *words = sys.argv[1:] or [""]
    if action in ("-h", "--help"):
        print(__doc__)
        return
    if action not in ("train", "smoke", "test"):
        sys.exit(f"error: say train, smoke or test.\n\n{__doc__}")
    if sys.version_info < (3, 10):  # noqa: UP036 (any Python may be the one that starts this)
        sys.exit(f"error: gptspeed needs Python 3.10 or newer, not {platform.python_version()}.")
    make_venv()
    install_torch()
    install("requirements.txt")
    if action == "train":
        command = [str(PYTHON), str(ROOT / "ch05_training_speed" / "01_opt_single_gpu.py"), *words]
    elif action == "smoke":
        pip_install("pytest", b"", "pytest>=8")
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", "-q", "-rfE", "tests/test_smoke.py", *words]
    else:
        install("requirements-dev.txt")
        install("requirements-no-deps.txt", "--no-deps", "--ignore-requires-python")
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", "-n", "2", "--dist", "worksteal", *words]
    if os.name != "nt":
        os.execv(PYTHON, command)  # Ctrl-C and SIGTERM then reach the script itself
    signal.signal(signal.SIGINT, lambda *_: None)  # Windows sends Ctrl-C to the child as well
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
