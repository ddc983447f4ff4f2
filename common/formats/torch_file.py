"""Open a file of tensors without running anything in it, and say what is wrong if it is not one."""

import pickle
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..support.errors import UserError, explained, first_line, is_out_of_memory
from ..text.readers.textfile import LFS_POINTER

COPY_AGAIN = "Download or copy it again."
FOLDER_ATTRIBUTE = 0x10  # of a zip entry


class DamagedFile(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is damaged, truncated or not a PyTorch file ({cause}). It was left as it is. "
            "Copy it again from its source or a backup, or start afresh in another folder."
        )


class _Unloaded:
    """Stands in for an object that was pickled beside the weights, so that its code never runs."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_tensor_file(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(40)
    if head.startswith(LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if head.startswith(b"GGUF"):
        raise UserError(f"{path} is a GGUF file, which we only write. Give the model's own folder.")
    if path.suffix == ".safetensors":
        with explained(f"{path} is damaged or truncated", COPY_AGAIN, SafetensorError):
            names = safe_open(path, "pt").keys()
            return {name: _one_tensor(path, name) for name in names}
    # Training scripts often save their argparse.Namespace, or NumPy numbers, with the weights.
    classes = []
    with suppress(Exception):  # the loading below says what is wrong with the file
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Unloaded, name) for name in classes]):
        return load_torch_file(path)


def _one_tensor(path: Path, name: str) -> torch.Tensor:
    """In fp32. What has been read of an open file stays in memory, so each tensor opens it anew."""
    with safe_open(path, "pt") as file:
        tensor = file.get_tensor(name)
        return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def load_torch_file(path: Path, mapped: bool = False) -> Any:
    """Onto the CPU, whichever device wrote it. `mapped` tensors take memory only where read."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.save writes checksums that torch.load ignores
                    raise ValueError("a checksum does not match")
            # torch skips such an entry, and returns whatever was in memory.
            if any(e.file_size and e.external_attr & FOLDER_ATTRIBUTE for e in archive.filelist):
                raise ValueError("its directory calls a tensor a folder")
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        if not isinstance(contents, _Unloaded):
            return contents
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error) and _Unloaded.__name__ not in str(error):
            raise DamagedFile(path, "unreadable") from None  # torch's advice here is unsafe
    except Exception as error:  # a broken archive or pickle can raise nearly anything
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
        raise DamagedFile(path, first_line(error).partition(". ")[0]) from None
    raise UserError(
        f"{path} holds pickled Python objects, and loading them would run their code. "
        "Save the weights alone: torch.save(model.state_dict(), path)."
    )


def peek(*files: Path) -> dict:
    """The contents of the first of these that loads, or {}. It reads none of the tensors."""
    for file in files:
        with suppress(Exception):  # what is missing or damaged is reported when it is loaded
            return dict(torch.load(file, "cpu", weights_only=True, mmap=True))
    return {}
