"""The checkpoint file: tensors and plain values only, so that loading it runs no code."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from ..config import ModelConfig, RunConfig, Speedups
from ..edits.record import Edits
from ..model import State
from ..support.errors import UserError, first_line
from ..support.storage import atomic_write
from ..text.tokenizer import Tokenizer
from .migrations import migrated
from .torch_file import DamagedFile, load_torch_file, peek

FILE_NAME = "checkpoint.pt"
PREVIOUS = "checkpoint-previous.pt"
BEST = "best.pt"
FORMAT = "gptspeed checkpoint"
FORMAT_VERSION = 7


@dataclass
class Checkpoint:
    """There is no loader or random state: batches and dropout follow from (seed, step)."""

    step: int
    train_seconds: float
    cfg: RunConfig
    tokenizer: Tokenizer
    data_fingerprint: str
    corpus_tokens: int
    weights: State
    optimizer: Mapping  # its state for each parameter, by name; empty in best.pt and snapshots
    scaler: dict
    val_loss: float | None = None  # of best.pt
    timed: dict = field(default_factory=dict)  # the kernels that a timing chose, and where
    shards: dict | None = None  # from 03: the folder that holds the tensors, and its checksums
    edits: Edits | None = None  # None if the release that wrote it did not record them
    # Under LoRA: the model that has the other weights, their checksum, and any tokens' new rows.
    base: dict | None = None


def save_checkpoint(path: Path, checkpoint: Checkpoint, keep_as: Path | None = None) -> None:
    """`keep_as` is a name under which the file that is being replaced lives on."""
    tokenizer = checkpoint.tokenizer  # stored whole, so that the folder opens anywhere, offline
    contents = vars(checkpoint) | {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "cfg": asdict(checkpoint.cfg),
        "optimizer": dict(checkpoint.optimizer),
        "edits": checkpoint.edits and asdict(checkpoint.edits),
        "tokenizer": json.dumps([tokenizer.name, tokenizer.vocab, tokenizer.merges]),
        "tokenizer_extras": json.dumps(tokenizer.extras),
    }
    with atomic_write(path) as file:
        torch.save(contents, file)
        if keep_as and path.exists():
            file.flush()  # a full disk must show before anything is given up
            keep_as.unlink(missing_ok=True)
            try:
                os.link(path, keep_as)  # so that `path` is never missing
            except OSError:  # a file system without links
                path.replace(keep_as)


def has_checkpoint(folder: Path) -> bool:
    return (folder / FILE_NAME).is_file() or (folder / PREVIOUS).is_file()


def recorded_precision(folder: Path) -> tuple[str | None, str | None]:
    """The precision, and the type of device, with which a run last saved."""
    cfg = peek(folder / FILE_NAME, folder / PREVIOUS).get("cfg", {})
    return cfg.get("precision"), cfg.get("device_type")


def load_latest(folder: Path, mapped: bool = False) -> tuple[Checkpoint, str]:
    """The newest sound checkpoint of a run, and a warning if that is the one before the last."""
    try:
        return load_checkpoint(latest := folder / FILE_NAME, mapped), ""
    except DamagedFile:
        with suppress(DamagedFile):
            before = load_checkpoint(folder / PREVIOUS, mapped)
            fault = "damaged" if latest.exists() else "missing"
            return before, f"{latest} is {fault}: using {PREVIOUS}, from step {before.step}"
        raise


def load_checkpoint(path: Path, mapped: bool = False) -> Checkpoint:
    return parse_checkpoint(load_torch_file(path, mapped), path)


def is_checkpoint(contents: Any) -> bool:
    return isinstance(contents, dict) and contents.get("format") == FORMAT


def parse_checkpoint(contents: Any, path: Path) -> Checkpoint:
    if not is_checkpoint(contents):
        raise UserError(f"{path} is not a gptspeed checkpoint. For other weights use --init-from.")
    try:
        if contents["format_version"] > FORMAT_VERSION:
            raise _too_new(path, f"has format version {contents['format_version']}")
        contents = migrated(contents)
        values = {f.name: contents[f.name] for f in fields(Checkpoint) if f.name in contents}
        cfg = dict(values["cfg"])
        cfg["model"] = _settings(ModelConfig, cfg["model"], path)
        cfg["speedups"] = _settings(Speedups, cfg["speedups"], path)
        values["cfg"] = _settings(RunConfig, cfg, path)
        extras = json.loads(contents["tokenizer_extras"])
        values["tokenizer"] = Tokenizer(*json.loads(values["tokenizer"]), **extras)
        values["edits"] = values.get("edits") and Edits(**values["edits"])
        saved = Checkpoint(**values)
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFile(path, first_line(error)) from None
    if saved.shards:
        from .sharded import read_shards  # slow to import

        saved.weights, saved.optimizer = read_shards(path.parent, saved.shards, saved.cfg.model)
        saved.shards = None  # it is now like any other
    return saved


def _settings(kind: Any, values: dict, path: Path) -> Any:
    if unknown := values.keys() - {f.name for f in fields(kind)}:
        raise _too_new(path, f"has the setting {min(unknown)}")
    return kind(**values)


def _too_new(path: Path, sign: str) -> UserError:
    return UserError(f"{path} {sign}, so a newer gptspeed wrote it. Upgrade gptspeed.")
