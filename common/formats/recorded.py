"""What a run folder says of its run, read without loading its weights."""

from contextlib import suppress
from pathlib import Path

import torch

from .checkpoint import FILE_NAME, PREVIOUS


def recorded_precision(folder: Path) -> tuple[str | None, str | None]:
    """The precision, and the type of device, with which the run last saved."""
    for name in (FILE_NAME, PREVIOUS):
        with suppress(Exception):  # what is missing or damaged is reported when it is loaded
            cfg = torch.load(folder / name, "cpu", weights_only=True, mmap=True)["cfg"]
            return cfg.get("precision"), cfg.get("device_type")
    return None, None
