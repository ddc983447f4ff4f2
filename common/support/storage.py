"""Where downloads and tokens are kept, and how a file is written so that half of it never shows."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import UserError, explained

ANOTHER_CACHE = "Set GPTSPEED_CACHE to a folder that you can write to."


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def cache_root() -> Path:
    own, shared = os.environ.get("GPTSPEED_CACHE"), os.environ.get("XDG_CACHE_HOME")
    return Path(own or Path(shared or Path.home() / ".cache", "gptspeed"))


def cache_folder(name: str) -> Path:
    with explained("Cannot write to the cache", ANOTHER_CACHE, OSError):
        (cache_root() / name).mkdir(parents=True, exist_ok=True)
    return cache_root() / name


def cache_lock(path: Path) -> AbstractContextManager:
    """One process builds `path`, and the others wait. Reading what is there needs no lock."""
    from filelock import FileLock

    with explained("Cannot write to the cache", ANOTHER_CACHE, OSError):
        return FileLock(path.with_name(f"{path.name[:2]}.lock")).acquire()  # files share a few


@contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one. Only one writer may be at work."""
    partial = path.with_name(path.name + ".partial")  # a fixed name: retries reuse the leftover
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:  # or a power cut could keep the new name and lose the bytes
                os.fsync(file.fileno())
        _replace(partial, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError) or not cause.strerror:
            raise
        raise UserError(
            f"Could not write {path}: {cause.strerror}. Any earlier file is unchanged. Check that "
            "its folder exists, is writable and has space."
        ) from None
    finally:
        with suppress(OSError):  # a read-only disk refuses even when there is nothing to remove
            partial.unlink()


def _replace(partial: Path, path: Path) -> None:
    for _ in range(60 if os.name == "nt" else 0):  # Windows refuses while a reader has it open
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(1)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
