"""Failures that the user can mend, as one short message with no traceback, safe to print."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

NETWORK_ADVICE = (
    "On several machines, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network interface "
    "that they share; NCCL_IB_DISABLE=1 rules out InfiniBand."
)


class UserError(Exception):
    """Its message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


@contextmanager
def explained(fault: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """An error of these kinds is the user's to mend. Its own words go in brackets."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{fault} ({first_line(error)}). {remedy}") from None


@contextmanager
def clear_errors() -> Iterator[None]:
    """Wraps each command. Anything that is not the user's to mend keeps its traceback."""
    if sys.stdout is None:  # closed by the shell
        sys.stdout = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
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
        message = explain(error)
        if message is None or os.environ.get("GPTSPEED_TRACEBACK") == "1":
            raise
        if _first_rank_to_fail():
            print(f"error: {printable(message)}", file=sys.stderr, flush=True)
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


def printable(text: object) -> str:
    """A file's name may hold escape codes, which a terminal would obey. Spell them out."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], str(text))


def one_line(name: object) -> str:
    """A message may have several lines, but a name in it stays on one."""
    return printable(name).replace("\n", "\\n")


def some_of(names: Sequence[object], shown: int = 3) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(one_line, names[:shown])) + more


def warn(warning: str) -> None:
    if warning:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def show(text: str) -> None:
    """A terminal would obey escape codes in a model's text. A file or a pipe gets it unchanged."""
    safe = "\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text
    print(safe, end="", flush=True)


def quoted(*words: object) -> str:
    """As they must be typed in this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(list(map(str, words)))


def explain(error: Exception) -> str | None:
    """The message for a failure that the user can mend, or None for a fault of ours."""
    # Matched by name: importing these classes would load torch, and --help must answer at once.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {"UserError", "PrecisionError"}:
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Use a smaller model or --context-length, or close other programs."
    if isinstance(error, ValueError) and "fully_shard doesn't support s" in str(error):
        return (
            "03 shares out the rows of each parameter, and one that was added is a single number. "
            "Give it the shape (1,), as torch.zeros(1) does, or train with 02."
        )
    if isinstance(error, RuntimeError) and "NCCL" in str(error):
        cause = " ".join(str(error).partition("Last error:")[2].strip().splitlines()[:1])
        return (
            f"NCCL failed ({first_line(error)}).{f' Its last error: {cause}.' if cause else ''} "
            f"NCCL_DEBUG=INFO shows more. {NETWORK_ADVICE}"
        )
    if "DistError" in kinds or (isinstance(error, RuntimeError) and "gloo" in str(error)):
        return (
            f"Lost contact with another rank ({first_line(error)}). It died, hung or cannot be "
            "reached: see its output. Add --resume to go on from the last checkpoint. "
            + NETWORK_ADVICE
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
