"""Let Ctrl-C or SIGTERM ask for a stop at the end of the step, rather than in the middle."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from shlex import join
from subprocess import list2cmdline
from types import FrameType

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self, announce: bool) -> None:
        self.signal = 0
        self._announce = announce
        can_listen = threading.current_thread() is threading.main_thread()
        self._before = {s: signal.signal(s, self._receive) for s in STOP_SIGNALS if can_listen}

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_first, self.signal = not self.signal, number
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if number == signal.SIGINT:  # torchrun passes a second Ctrl-C on as SIGTERM
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_first and self._announce:
            with suppress(OSError):  # not print: the interrupted code may be in the middle of one
                os.write(2, b"\nFinishing this step, then saving. A second Ctrl-C stops at once.\n")

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)


def resume_command(folder: Path, has_out: bool) -> str:
    """The command line of this run, with --resume, quoted for the shell."""
    words = [sys.executable, *sys.orig_argv[1:]]
    if "LOCAL_RANK" in os.environ and (launcher := psutil.Process().parent()):
        launched = launcher.cmdline()
        words = launched if sys.argv[-1] in launched or "ddp" in launched else words
    words += [] if has_out else ["--out", str(folder)]
    words += [] if "--resume" in words else ["--resume"]
    return list2cmdline(words) if os.name == "nt" else join(words)
