"""The two ways in: a whole script, or a loop inside a `with` block."""

import json
import multiprocessing
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from ..support.errors import UserError, clear_errors
from .report import as_json, as_text
from .visit import Visit
from .watching import DOCTOR, current_stack

GRACE_SECONDS = 15  # for the replays, and for a step that turns out longer than those before it


@contextmanager
def doctor(seconds: float = 90) -> Iterator[dict]:
    """Watch the training loop inside this block, stop it once enough is known, and print a report.

    The dictionary that it gives is then filled with the report's JSON.
    """
    report: dict = {}
    with ExitStack() as undo, (visit := Visit(undo, seconds)).watching():
        yield report
    report |= print_report(visit, sys.stdout)


def print_report(visit: Visit, screen: TextIO | None, json_file: Path | None = None) -> dict:
    if not visit.steps.count:
        cause = " ".join(visit.notes) or "The script ended without an optimizer step."
        raise UserError(
            f"{cause} The doctor finds steps by the step() of a torch.optim optimizer, called in "
            "the script's own process."
        )
    if not visit.is_first_rank:
        return {}
    report = as_json(visit)
    sys.stdout.flush()
    print(f"\n{as_text(report)}", file=screen, flush=True)
    if json_file:
        json_file.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return report


def run_script(script: Path, words: list[str], seconds: float, json_file: Path | None) -> None:
    """Runs it as `python script words` would."""
    script, json_file, screen = script.absolute(), json_file and json_file.absolute(), sys.stdout
    sys.argv, sys.path[0] = [str(script), *words], str(script.resolve().parent)
    # Nothing is ever undone, so a save that the script left for its exit is skipped too.
    visit, reporting = Visit(ExitStack(), seconds), threading.Lock()
    status: str | int | None = None

    def end_by_force() -> None:
        """An exception cannot stop a script that sleeps, compiles or catches everything."""
        while not (reporting.locked() or (why := why_stuck(visit))):
            time.sleep(0.1)
        try:
            if reporting.acquire(blocking=False):
                visit.notes.append(why)
                visit.times_stopped += 1
                with clear_errors():
                    print_report(visit, screen, json_file)
            else:  # Python would wait for ever for a thread that the script has left running
                threading.main_thread().join()
                time.sleep(3)
        finally:
            for worker in multiprocessing.active_children():
                worker.terminate()
            os._exit(bool(status or not visit.steps.count))

    threading.Thread(target=end_by_force, daemon=True).start()
    try:
        with suppress(KeyboardInterrupt), visit.watching():
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        status = None if visit.times_stopped else stop.code
    except UserError:
        raise
    except Exception as error:
        status = own_traceback(error)
    reporting.acquire()
    if visit.steps.count or not status:
        print_report(visit, screen, json_file)
    sys.exit(status)


def why_stuck(visit: Visit) -> str:
    if visit.times_stopped > 1:
        return "The script caught the doctor's signal to stop, so it was ended by force."
    if time.monotonic() < visit.start + visit.seconds + (GRACE_SECONDS if visit.steps.count else 0):
        return ""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1.0)  # so that the script stands still
    stack = current_stack(sys._current_frames()[threading.main_thread().ident or 0])
    sys.setswitchinterval(usual)
    where = f"at {stack.own(stack.compiled_depth)}"
    if visit.steps.count:
        cause = f"Time ran out {f'while trying {visit.trying}' if visit.trying else where}."
    else:
        cause = f"No optimizer step came within {visit.seconds:g} seconds; the script was {where}."
    return f"{cause} Raise --seconds to learn more."


def own_traceback(error: Exception) -> str:
    shown = traceback.TracebackException.from_exception(error)
    ours = (DOCTOR, runpy.run_path.__code__.co_filename)
    # The last frame stays even if it is ours, so that a fault of the doctor shows as one.
    shown.stack[:-1] = [frame for frame in shown.stack[:-1] if not frame.filename.startswith(ours)]
    return "".join(shown.format()).rstrip()
