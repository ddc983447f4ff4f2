"""A run's folder: who may write to it, and its log of metrics."""

import json
import os
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import ClassVar
from weakref import WeakSet

from filelock import FileLock, Timeout

from ..distributed import World
from ..edits.record import COPIES
from ..flags.config_file import as_toml
from ..support.errors import UserError, explained
from ..support.storage import atomic_write, write_text
from .checkpoint import BEST, FILE_NAME, PREVIOUS
from .metrics import FORMAT_VERSION, METRICS, SUMMARY, iter_metrics

SHARED_DISK_SECONDS = 15  # a network file system may take a moment to show a new file


class RunFolder:
    """Every rank holds one. Only rank 0 writes."""

    claimed: ClassVar[WeakSet["RunFolder"]] = WeakSet()  # by this process

    def __init__(self, path: Path, world: World) -> None:
        self.path, self.world = path, world
        self.checkpoint = path / FILE_NAME
        self.config = path / "config.toml"
        # The system frees it, however the process ends.
        self._lock = FileLock(path / ".lock", thread_local=False)

    @classmethod
    def new(cls, name: str, world: World) -> "RunFolder":
        path = first = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}")
        for attempt in count(2) if world.is_main else ():
            first.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
            path = Path(f"{first}-{attempt}")
        return cls(world.gather(path)[0], world)

    def refuse_to_overwrite(self, resume: bool) -> None:
        path, names = self.path, (FILE_NAME, PREVIOUS, SUMMARY, BEST, METRICS, "loss.png")
        held = [name for name in names if self.world.is_main and (path / name).exists()]
        if METRICS in held and not (path / METRICS).stat().st_size:
            held.remove(METRICS)  # a run that died before its first step leaves only an empty log
        other = "choose another --out"
        with self.world.fail_together():
            if self.world.is_main and path.exists() and not path.is_dir():
                raise UserError(f"--out {path} is a file. Name a folder.")
            if held and not resume:
                raise UserError(f"{path} already holds a run. Add --resume to go on, or {other}.")
            if held[:1] == [SUMMARY]:
                raise UserError(f"{path} holds a finished run with no {FILE_NAME}, so {other}.")

    def claim(self) -> None:
        """Lock the folder for this run, and make sure that all ranks see the same one."""
        marker = self.path / self.world.gather(f".shared-{uuid.uuid4().hex}")[0]
        with self.world.fail_together():
            if self.world.is_main:
                self._acquire()
                marker.touch()
        deadline = time.monotonic() + SHARED_DISK_SECONDS
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        seen = self.world.gather(marker.exists())
        if self.world.is_main:
            marker.unlink()
        if not all(seen):
            raise UserError(
                f"Rank {seen.index(False)} does not see rank 0's run folder at {self.path}. "
                "--out must be on a disk that is shared by all machines."
            )

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=1)
            self.claimed.add(self)
        except OSError as error:
            is_live = isinstance(error, Timeout)
            cause = "it is in use by another live run" if is_live else error.strerror
            raise UserError(f"Cannot write to {self.path}: {cause}. Use another --out.") from None

    def is_in_use(self) -> bool:
        """Whether a live run holds it."""
        try:
            if Path(self._lock.lock_file).exists():
                self._lock.acquire(timeout=0)
                self.release()
        except OSError as error:  # a folder that cannot be locked at all has no live run of ours
            return isinstance(error, Timeout)
        return False

    def release(self) -> None:
        self._lock.release()

    def write_config(self, flags: dict) -> None:
        with self.world.fail_together():
            if self.world.is_main:
                heading = f"# Format {FORMAT_VERSION}. To repeat this run: --config THIS_FILE\n"
                # A file of the reader's own, perhaps the very --config, is not ours to replace.
                if not self.config.exists() or self.config.read_bytes().startswith(b"# Format "):
                    write_text(self.config, heading + as_toml(flags))

    def discard_dry_run(self) -> None:
        for name in (BEST, SUMMARY, FILE_NAME) if self.world.is_main else ():
            (self.path / name).unlink(missing_ok=True)

    def rewind(self, step: int) -> list[dict]:
        """Drop what was logged after the checkpoint, as those steps will run again.

        Returns the evaluations that remain. A long run's log is never in memory as a whole.
        """
        evaluations = []
        with self.world.fail_together():
            if self.world.is_main:
                with atomic_write(self.path / METRICS) as file:
                    for line in iter_metrics(self.path) if step else ():
                        if line["step"] <= step:
                            file.write(_encoded(line))
                            evaluations += [line] if "val_loss" in line else []
        return self.world.gather(evaluations)[0]

    def keep_sources(self, sources: dict[str, str]) -> None:
        """The first copy of a file stays, and a later version of it gets a number."""
        for name, text in sources.items() if self.world.is_main else ():
            (self.path / COPIES).mkdir(exist_ok=True)
            for number in count(1):
                copy = self.path / COPIES / (f"{name[:-3]}-{number}.py" if number > 1 else name)
                if not copy.exists() or copy.read_bytes() == text.encode():
                    write_text(copy, text)
                    break

    def log(self, lines: list[dict], sync: bool = False) -> None:
        if not self.world.is_main:
            return
        log, remedy = self.path / METRICS, "Free some space, then add --resume to go on."
        with explained(f"Could not write {log}", remedy, OSError), log.open("ab") as file:
            file.writelines(map(_encoded, lines))
            if sync:
                file.flush()
                os.fsync(file.fileno())


def _encoded(line: dict) -> bytes:
    return f"{json.dumps(line)}\n".encode()
