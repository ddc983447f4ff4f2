"""Start one of our scripts in a new process, or as several ranks on this machine."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def command(script: Path, ranks: int = 1) -> list[str]:
    launcher = ["-m", "torch.distributed.run", *local_launch(ranks)] if ranks > 1 else []
    is_installed = ROOT in script.parents and (ROOT / "__init__.py").exists()
    # Then `common` must come from the package.
    through = [str(ROOT / "scripts" / "cli.py"), "run-file"] if is_installed else []
    return [sys.executable, *launcher, *through, str(script)]


def last_words(errors: str, status: int) -> str:
    """Why a process failed: our own message if it left one, or else its last line."""
    lines = errors.strip().splitlines() or [f"exit status {status}"]
    ours = [line for line in lines if line.startswith("error: ")]
    return (ours or lines)[-1].removeprefix("error: ")


def local_launch(ranks: int) -> list[str]:
    """torchrun's options for this machine alone, whether or not its host name resolves."""
    return ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]


def launch(ranks: int, words: list[str]) -> int:
    """Run `python WORDS` as each rank. Returns the exit status."""
    if os.name == "nt":
        return launch_without_torchrun(ranks, words)
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        torchrun.main([*local_launch(ranks), *words])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError:  # the ranks have said why
        return 1
    return 0


def launch_without_torchrun(ranks: int, words: list[str]) -> int:
    """torch for Windows lacks libuv, and torchrun's own rendezvous ignores USE_LIBUV=0.
    The ranks' rendezvous obeys it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"OMP_NUM_THREADS": "1", **os.environ, "USE_LIBUV": "0"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    with tempfile.TemporaryDirectory() as folder:
        workers = []
        for rank in map(str, range(ranks)):
            own = {"RANK": rank, "LOCAL_RANK": rank}
            own["TORCHELASTIC_ERROR_FILE"] = str(Path(folder, rank, "error.json"))  # one message
            workers.append(subprocess.Popen([sys.executable, *words], env=shared | own))
        while any(worker.poll() is None for worker in workers):
            with suppress(KeyboardInterrupt):  # the console has sent it to the ranks too
                time.sleep(0.1)
    return max(abs(worker.returncode) for worker in workers)
