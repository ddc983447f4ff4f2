"""Turn failures that the user can mend into one short message, with no traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """Its message names the cause and the remedy."""


@contextmanager
def clear_errors() -> Iterator[None]:
    """Wraps each command. Anything that is not the user's to mend keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a sample may hold what the terminal cannot encode
            stream.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader of our output, such as `head`, has left
        silence_stdout()
        sys.exit(141)
    except Exception as error:
        message = _explain(error)
        if message is None:
            raise
        if _first_rank_to_fail():
            print(f"error: {message}", file=sys.stderr, flush=True)
        sys.exit(1)


def silence_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    if isinstance(error, RuntimeError):
        return any(sign in str(error) for sign in signs)
    return isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def _explain(error: Exception) -> str | None:
    # Matched by name: importing these classes would load torch, and --help must answer at once.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {"UserError", "PrecisionError"}:
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Use a smaller model or --context-length, or close other programs."
    if "DistError" in kinds or (isinstance(error, RuntimeError) and "gloo" in str(error)):
        return (
            f"Lost contact with another rank ({first_line(error)}). It died, hung or cannot be "
            "reached: see its output. Add --resume to go on from the last checkpoint."
        )
    if isinstance(error, OSError) and error.strerror:
        place = f" at {error.filename}" if error.filename else ""
        return f"{error.strerror}{place}. Check the path, its permissions and the free disk space."
    return None


def _first_rank_to_fail() -> bool:
    """Under torchrun all ranks meet the same error. The first one on each machine reports it."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # <attempt>/<local rank>/error.json
    if not error_file or not Path(error_file).parent.name.isdigit():
        return True
    try:
        (Path(error_file).parents[1] / "reported").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
