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
from ..support.errors import UserError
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
        path = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}")
        stem = path.name
        for attempt in count(2) if world.is_main else ():
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
            path = path.with_name(f"{stem}-{attempt}")
        return cls(world.gather(path)[0], world)

    def refuse_to_overwrite(self, resume: bool) -> None:
        with self.world.fail_together():
            if self.world.is_main and self.path.exists() and not self.path.is_dir():
                raise UserError(f"--out {self.path} is a file. Name a folder.")
            names = FILE_NAME, PREVIOUS, SUMMARY, BEST, METRICS, "loss.png"
            files = [self.path / name for name in names if self.world.is_main]
            held = [
                file.name  # a run that died before its first step leaves only an empty log
                for file in files
                if file.exists() and (file.name != METRICS or file.stat().st_size)
            ]
            if held and not resume:
                raise UserError(
                    f"{self.path} already holds a run. "
                    "Add --resume to continue it, or choose another --out."
                )
            if held[:1] == [SUMMARY]:
                raise UserError(
                    f"{self.path} holds a finished run with no {FILE_NAME}, so it "
                    "cannot be continued. Choose another --out."
                )

    def claim(self) -> None:
        """Lock the folder for this run, and make sure that all ranks see the same one."""
        marker = self.world.gather(self.path / f".shared-{uuid.uuid4().hex}")[0].name
        with self.world.fail_together():
            if self.world.is_main:
                self._acquire()
                (self.path / marker).touch()
        try:
            with self.world.fail_together():
                self._wait_for(self.path / marker)
        finally:
            if self.world.is_main:
                (self.path / marker).unlink()

    def _acquire(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=1)
            self.claimed.add(self)
        except Timeout:
            raise UserError(
                f"{self.path} is in use by another live run. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from None

    def _wait_for(self, marker: Path) -> None:
        deadline = time.monotonic() + SHARED_DISK_SECONDS
        while not marker.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {self.world.rank} does not see rank 0's run folder at {self.path}. "
                    "--out must be on a disk that is shared by all machines."
                )
            time.sleep(0.2)

    def is_in_use(self) -> bool:
        """Whether a live run holds it."""
        with suppress(OSError):  # a folder that cannot be locked has no live run of ours
            try:
                if Path(self._lock.lock_file).exists():
                    self._lock.acquire(timeout=0)
            except Timeout:
                return True
        self.release()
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
                            file.write(_as_text([line]).encode())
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
        try:
            with (self.path / METRICS).open("ab") as file:
                file.write(_as_text(lines).encode())
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise UserError(
                f"Could not write {self.path / METRICS}: {error.strerror}. Free some space, "
                "then add --resume to go on from the last checkpoint."
            ) from None


def _as_text(lines: list[dict]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
