"""The checkpoint file: tensors and plain values only, so that loading it runs no code."""

import json
import pickle
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..config import ModelConfig, RunConfig, Speedups
from ..model import State
from ..support.errors import UserError, first_line, is_out_of_memory
from ..support.storage import atomic_write
from ..text.tokenizer import Tokenizer

FILE_NAME = "checkpoint.pt"
FORMAT = "gptspeed checkpoint"
FORMAT_VERSION = 1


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
    optimizer: dict  # its state for each parameter, by name: 00 and 01 group them differently
    scaler: dict


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tokenizer = checkpoint.tokenizer  # stored whole, so that the folder opens anywhere, offline
    contents = vars(checkpoint) | {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "cfg": asdict(checkpoint.cfg),
        "tokenizer": json.dumps([tokenizer.name, tokenizer.vocab, tokenizer.merges]),
    }
    with atomic_write(path) as file:
        torch.save(contents, file)


def load_checkpoint(path: Path) -> Checkpoint:
    return parse_checkpoint(load_torch_file(path), path)


def is_checkpoint(contents: Any) -> bool:
    return isinstance(contents, dict) and contents.get("format") == FORMAT


def parse_checkpoint(contents: Any, path: Path) -> Checkpoint:
    if not is_checkpoint(contents):
        raise UserError(f"{path} is not a gptspeed checkpoint. For other weights use --init-from.")
    if contents.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {contents.get('format_version')}, and this gptspeed reads "
            f"version {FORMAT_VERSION}. Upgrade gptspeed."
        )
    try:
        values = {name: contents[name] for name in Checkpoint.__annotations__}
        cfg = values["cfg"]
        nested = {"model": ModelConfig(**cfg["model"]), "speedups": Speedups(**cfg["speedups"])}
        values["cfg"] = RunConfig(**cfg | nested)
        values["tokenizer"] = Tokenizer(*json.loads(values["tokenizer"]))
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None
    return Checkpoint(**values)


def load_torch_file(path: Path) -> Any:
    """Onto the CPU, whichever device wrote it, and without running anything in it."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.save writes checksums that torch.load ignores
                    raise ValueError("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a broken archive or pickle can raise nearly anything
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds pickled Python objects, and loading them would run their code. "
                "Save the weights alone: torch.save(model.state_dict(), path)."
            ) from None
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> UserError:
    unreadable = isinstance(error, pickle.UnpicklingError)  # torch's advice here is unsafe
    cause = "unreadable" if unreadable else first_line(error).partition(". ")[0]
    return UserError(
        f"{path} is damaged, truncated or not a PyTorch file ({cause}). It was left as it is. "
        "Copy it again from its source or a backup, or start afresh in another folder."
    )
