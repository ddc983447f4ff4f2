"""03's tensors, in a folder to which each rank writes its own rows (torch.distributed.checkpoint).

checkpoint.pt names the folder and is written last, so its one rename completes the save.
"""

import pickle
import shutil
import uuid
import warnings
import zlib
from collections import UserDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ..config import ModelConfig
from ..distributed import World
from ..model import State, without_padding
from ..support.errors import UserError, first_line
from .torch_file import DamagedFile, peek

# All that the index of a sound folder is made of. It is a pickle, which could name anything.
INDEX_PARTS = {
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta "
    "TensorProperties TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata "
    "_MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size float64 float32 float16 bfloat16 int64 int32 uint8 bool",
}


def write_shards(run: Path, step: int, weights: State, optimizer: Mapping, world: World) -> dict:
    """All ranks call this. Returns what checkpoint.pt must record."""
    folder = run / world.gather(f"shards-{step}-{uuid.uuid4().hex[:8]}")[0]
    tensors = {f"weights/{name}": tensor for name, tensor in weights.items()}
    for name, state in optimizer.items():
        tensors |= {f"optimizer/{name}/{key}": tensor for key, tensor in state.items()}
    try:
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(str(folder)))
    except dcp.CheckpointException as error:
        shutil.rmtree(folder, ignore_errors=True)
        cause = first_line(next(iter(error.failures.values()))[0])
        remedy = "The earlier checkpoint stays. Free some space."
        raise UserError(f"Could not write {folder} ({cause}). {remedy}") from None
    mine = [*folder.glob(f"__{world.rank}_*"), *(folder.glob(".metadata") if world.is_main else ())]
    everyone = world.gather({file.name: _checksum(file) for file in mine})
    return {"folder": folder.name, "crc32": {k: v for part in everyone for k, v in part.items()}}


def read_shards(run: Path, record: dict, cfg: ModelConfig) -> tuple[State, Mapping]:
    """The weights, whole, and the optimizer's state, which is read a parameter at a time."""
    folder = run / Path(record["folder"]).name
    for name, checksum in record["crc32"].items():
        file = folder / Path(name).name
        if not file.is_file() or _checksum(file) != checksum:
            raise DamagedFile(file, "it is missing, or its checksum does not match")
    reader = _Reader(str(folder))
    names = [k.split("/")[1] for k in reader.index.state_dict_metadata if "optimizer/" in k]
    optimizer = _ReadWhenNeeded({n: partial(reader.tensors, f"optimizer/{n}/") for n in names})
    return without_padding(reader.tensors("weights/"), cfg.vocab_size), optimizer


def remove_unused_shards(run: Path, checkpoints: list[Path]) -> None:
    used = {(peek(path).get("shards") or {}).get("folder") for path in checkpoints}
    for folder in run.glob("shards-[0-9]*-????????"):
        if folder.name not in used:
            shutil.rmtree(folder, ignore_errors=True)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path  # where it was written, perhaps on another system
        if name not in INDEX_PARTS.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        path = Path(folder, ".metadata")
        try:
            with path.open("rb") as file:
                self.index = _IndexUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise DamagedFile(path, first_line(error)) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.index

    def tensors(self, prefix: str) -> State:
        found = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in self.index.state_dict_metadata.items()
            if key.startswith(prefix)
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that this one process reads alone
            dcp.load(found, storage_reader=self, no_dist=True)
        return {key.removeprefix(prefix): tensor for key, tensor in found.items()}


class _ReadWhenNeeded(UserDict):
    """It holds, for each name, the function that reads its value."""

    def __getitem__(self, name: str) -> State:
        return self.data[name]()
