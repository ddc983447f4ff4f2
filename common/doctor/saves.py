"""Keep a trial from replacing a checkpoint.

Skipping torch.save is not enough. A script may open the file first, which empties it. It may save
under a temporary name and rename that. And it may delete older checkpoints to make room.
"""

import io
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from ..support.errors import UserError
from .watching import intercept

SUFFIXES = {".pt", ".pth", ".ckpt", ".safetensors", ".distcp"}


class SkippedSaves:
    def __init__(self, undo: ExitStack) -> None:
        self.paths: list[Path] = []
        intercept(undo, self._save, "torch.save", "torch.serialization.save", "torch.jit.save")
        intercept(undo, self._open, "builtins.open", "io.open")
        intercept(undo, self._rename, "os.replace", "os.rename", "shutil.move")
        intercept(undo, self._delete, "os.remove", "os.unlink", "shutil.rmtree")
        intercept(undo, refuse_to_spawn, "torch.multiprocessing.spawn")
        if find_spec("safetensors"):  # save_file and save_model both end in this function
            intercept(undo, self._save, "safetensors.torch.serialize_file")
        if "WORLD_SIZE" in os.environ:
            intercept(undo, self._save, "torch.distributed.checkpoint.save")

    def missed_by(self, error: BaseException) -> Path | None:
        """The file, if the script failed because it wanted to read what it had saved."""
        named = (path for path in self.paths if path.name in str(error))
        return next(named, None) if isinstance(error, OSError) else None

    def _save(self, save: Callable, obj: Any = None, f: Any = None, *args: Any, **kw: Any) -> None:
        if isinstance(f, io.BytesIO):  # this is also how a tensor is pickled
            save(obj, f, *args, **kw)
        else:
            folder = getattr(kw.get("storage_writer"), "path", kw.get("checkpoint_id"))  # of shards
            self._skip(as_path(f) or getattr(f, "name", folder))

    def _skip(self, target: Any) -> None:
        if (path := as_path(target)) and path not in self.paths:
            self.paths.append(path)

    def _open(self, open_: Callable, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO:
        if "w" in mode and (path := as_path(file)) and is_checkpoint(path):
            self._skip(path)
            with tempfile.TemporaryFile() as scratch:
                file = os.dup(scratch.fileno())
        return open_(file, mode, *args, **kwargs)

    def _rename(self, rename: Callable, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if not (as_path(src) in self.paths or holds_checkpoint(src) or holds_checkpoint(dst)):
            return rename(src, dst, *args, **kwargs)
        self._skip(dst)
        return dst

    def _delete(self, delete: Callable, path: Any, *args: Any, **kwargs: Any) -> None:
        was_never_written = as_path(path) in self.paths and not Path(path).exists()
        if not (was_never_written or holds_checkpoint(path)):
            delete(path, *args, **kwargs)


def holds_checkpoint(target: Any) -> bool:
    files = [path, *path.rglob("*")] if (path := as_path(target)) else []
    return any(file.is_file() and is_checkpoint(file) for file in files)


def is_checkpoint(path: Path) -> bool:
    start = b""  # torch.save writes a zip file that starts with data.pkl
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            start = file.read(300)
    suffix = Path(path.name.removesuffix(".gz")).suffix
    return suffix in SUFFIXES or (start[:2] == b"PK" and b"data.pkl" in start)


def refuse_to_spawn(*args: Any, **kwargs: Any) -> None:
    raise UserError(
        "The doctor can neither watch the processes of torch.multiprocessing.spawn nor skip their "
        "saves. Start the ranks with torchrun, or train in one process."
    )


def as_path(target: Any) -> Path | None:
    return Path(os.fsdecode(target)).absolute() if isinstance(target, str | os.PathLike) else None
