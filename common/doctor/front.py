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
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from ..support.errors import UserError, printable
from .report import as_text
from .visit import Enough, Visit, is_first_rank
from .watching import DOCTOR, current_stack

GRACE_SECONDS = 15  # for the replays, and for a step that turns out longer than those before it
NO_STEP = (
    "The doctor finds steps by the step() of a torch.optim optimizer, called in the script's own "
    "process."
)


@contextmanager
def doctor(seconds: float = 90) -> Iterator[dict]:
    """Watch the training loop inside this block, stop it once enough is known, and print a report.

    The dictionary that it gives is then filled with the report's JSON.
    """
    result: dict = {}
    with ExitStack() as undo:
        visit = Visit(undo, seconds)
        try:
            yield result
        except Enough:
            pass
        except Exception as error:
            if not visit.excuses(error):
                raise
    if not visit.steps.count:
        raise UserError(f"The block ended without an optimizer step. {NO_STEP}")
    if is_first_rank():
        result |= visit.report()
        print(f"\n{as_text(result)}")


def run_script(script: Path, words: list[str], seconds: float, json_file: Path | None) -> None:
    """Runs it as `python script words` would."""
    script, json_file = script.absolute(), json_file and json_file.absolute()
    sys.argv, sys.path[0] = [str(script), *words], str(script.resolve().parent)
    reporting = threading.Lock()  # taken by whichever thread ends the visit

    def report() -> None:
        if is_first_rank():
            result = visit.report()
            sys.stdout.flush()
            print(f"\n{as_text(result)}", file=sys.__stdout__, flush=True)  # it may be redirected
            if json_file:
                json_file.write_text(json.dumps(result, indent=1), encoding="utf-8")

    def end_if_stuck() -> None:
        """An exception cannot stop a script that sleeps, compiles or catches everything."""
        while not (why := why_stuck(visit)):
            time.sleep(0.1)
        reporting.acquire()
        try:
            if visit.steps.count:
                visit.notes.append(why)
                visit.times_stopped += 1
                report()
            elif is_first_rank():
                print(f"\nerror: {printable(why)}", file=sys.__stderr__, flush=True)
            else:
                time.sleep(3)  # or torchrun would end the first rank before it has spoken
        finally:
            exit_at_once(failed=not visit.steps.count)

    # Nothing is ever undone, so a save that the script left for its exit is skipped too.
    visit = Visit(ExitStack(), seconds)
    status: str | int | None = None
    threading.Thread(target=end_if_stuck, daemon=True).start()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except (Enough, KeyboardInterrupt):
        pass
    except UserError:
        raise
    except SystemExit as stop:
        status = None if visit.times_stopped else stop.code
    except Exception as error:
        if not visit.excuses(error):
            print_own_traceback(error)
            status = 1
    reporting.acquire()
    visit.plan.close()
    failed = bool(status or not visit.steps.count)
    threading.Thread(target=end_lingering_threads, args=(failed,), daemon=True).start()
    if visit.steps.count:
        report()
    if status:
        sys.exit(status)
    if not visit.steps.count:
        raise UserError(f"{script.name} ended without an optimizer step. {NO_STEP}")


def why_stuck(visit: Visit) -> str:
    late = time.monotonic() - visit.start - visit.seconds
    if visit.times_stopped > 1:
        return "The script caught the doctor's signal to stop, so it was ended by force."
    if late < (GRACE_SECONDS if visit.steps.count else 0):
        return ""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1.0)  # so that the script stands still
    stack = current_stack(sys._current_frames()[threading.main_thread().ident or 0])
    sys.setswitchinterval(usual)
    place = stack.own(stack.compiled_depth)
    if visit.steps.count:
        doing = f"while trying {visit.trying}" if visit.trying else f"at {place}"
        return f"Time ran out {doing}. Raise --seconds to learn more."
    return (
        f"No optimizer step came within {visit.seconds:g} seconds; the script was at {place}. "
        f"Raise --seconds, or make its start or its step shorter. {NO_STEP}"
    )


def end_lingering_threads(failed: bool) -> None:
    """Python would wait for ever for a thread of the script's, such as one that fetches batches."""
    threading.main_thread().join()
    time.sleep(3)
    exit_at_once(failed)


def exit_at_once(failed: bool) -> NoReturn:
    for worker in multiprocessing.active_children():
        worker.terminate()
    os._exit(failed)


def print_own_traceback(error: Exception) -> None:
    shown = traceback.TracebackException.from_exception(error)
    ours = (DOCTOR, runpy.run_path.__code__.co_filename)
    # The last frame stays even if it is ours, so that a fault of the doctor shows as one.
    shown.stack[:-1] = [frame for frame in shown.stack[:-1] if not frame.filename.startswith(ours)]
    print("".join(shown.format()), end="", file=sys.stderr)
