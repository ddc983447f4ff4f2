"""Let Ctrl-C, SIGTERM or a closed terminal ask for a stop at a safe moment, not in mid-step."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from ..support.errors import quoted

HANGUP = getattr(signal, "SIGHUP", signal.SIGTERM)  # Windows has none
STOP_SIGNALS = tuple(dict.fromkeys((signal.SIGINT, signal.SIGTERM, HANGUP)))


class StopRequest:
    def __init__(self, announce: bool, owns_process: bool = True) -> None:
        self.signal = 0
        self._announce, self._owns_process = announce, owns_process
        self._launcher = os.getppid() if "LOCAL_RANK" in os.environ else None
        can_listen = threading.current_thread() is threading.main_thread()
        under_nohup = signal.getsignal(HANGUP) == signal.SIG_IGN
        wanted = [s for s in STOP_SIGNALS if can_listen and not (s == HANGUP and under_nohup)]
        self._before = {s: signal.signal(s, self._receive) for s in wanted}

    def pending(self) -> int:
        """The signal, or 0. A torchrun that was killed outright sends none, but counts as one."""
        if not self.signal and self._launcher not in (None, os.getppid()):
            self.signal = HANGUP
        return self.signal

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_first, self.signal = not self.signal, number
        # In a notebook, the second interrupt must end the cell and not the kernel.
        at_once = signal.SIG_DFL if self._owns_process else signal.default_int_handler
        signal.signal(signal.SIGINT, at_once)
        if number == signal.SIGINT:  # torchrun passes a second Ctrl-C on as SIGTERM
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_first and self._announce:
            with suppress(OSError):  # not print: the interrupted code may be in the middle of one
                os.write(2, b"\nFinishing this step, then saving. A second Ctrl-C stops at once.\n")

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def resume_command(folder: Path, has_out: bool) -> str:
    """The command line of this run, with --resume. Ask while the launcher is still alive."""
    words = [sys.executable, *sys.orig_argv[1:]]
    with suppress(psutil.Error):
        if "LOCAL_RANK" in os.environ and (launcher := psutil.Process().parent()):
            launched = launcher.cmdline()
            words = launched if {sys.argv[-1], "ddp", "fsdp"} & set(launched) else words
    words += [] if has_out else ["--out", str(folder)]
    words += [] if "--resume" in words else ["--resume"]
    return quoted(*words)
