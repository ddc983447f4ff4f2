"""The processes of a run. One process is simply rank 0 of 1, so callers need no branches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import UserError
from .precision import select_device

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks on this machine
    note: str = ""  # for the report

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Over all ranks, on the CPU. For a tensor that is there already, no GPU has to wait."""
        values = values.cpu()
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """An error on one rank is raised on all, so that none is left waiting for it."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        for failure in self.gather(message):
            if failure:
                raise UserError(failure)


@contextmanager
def one_process(device_request: str) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ:
        raise UserError(
            "This script trains in one process, but torchrun started several. "
            "Give torchrun 02_opt_multi_gpu_ddp.py instead."
        )
    device, note = select_device(device_request)
    if device.index is not None and device.type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device.index)
    yield World(device, note=note)


@contextmanager
def process_group(device_request: str, timeout_seconds: float = 600) -> Iterator[World]:
    """Join the ranks that torchrun started. Under plain python, be a group of one."""
    launched = "LOCAL_RANK" in os.environ
    rank, size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device, note = select_device(device_request)
    if device.type == "mps" and size == 1:  # DDP cannot wrap a model there, even alone
        yield World(device, note="DDP does not support MPS: training as one plain process")
        return
    count = 0 if device.type == "cpu" else torch.accelerator.device_count()
    device, idle = place_rank(device, int(os.environ.get("LOCAL_RANK", "0")), local_size, count)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    timeout = timedelta(seconds=timeout_seconds)
    store: dist.Store = dist.HashStore() if not launched and os.name != "nt" else _store(timeout)
    backend = backend_for(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    yield World(device, rank, size, local_size, note or idle)
    dist.destroy_process_group()  # not after an error: it could wait for a rank that is dead


def place_rank(
    device: torch.device, local_rank: int, local_size: int, count: int
) -> tuple[torch.device, str]:
    """This rank's device out of the machine's `count`, and a note if some stay idle."""
    if device.type == "cpu":
        return device, ""
    if device.type == "mps":
        raise UserError("Ranks cannot share Apple's GPU. Use one process, or add --device cpu.")
    if local_size > count:
        raise UserError(
            f"{local_size} ranks were started on a machine with {count} GPU(s). "
            f"Use torchrun --nproc-per-node {count}, or add --device cpu."
        )
    if device.index is not None and local_size > 1:
        raise UserError(
            f"--device {device} would put every rank on one GPU. "
            f"Use --device {device.type}, and choose the cards with CUDA_VISIBLE_DEVICES."
        )
    idle = f"{count - local_size} of {count} GPUs are idle; use torchrun --nproc-per-node {count}"
    index = local_rank if device.index is None else device.index
    return torch.device(device.type, index), idle if local_size < count else ""


def backend_for(device: torch.device) -> str:
    """Gradients travel by the GPUs' own library. Bookkeeping goes by gloo, off the GPUs."""
    if device.type == "cuda" and dist.is_nccl_available():
        return "cpu:gloo,cuda:nccl"
    return "cpu:gloo,xpu:xccl" if device.type == "xpu" else "gloo"  # Windows has no NCCL


def _store(timeout: timedelta) -> dist.Store:
    if "LOCAL_RANK" not in os.environ:  # Windows has no HashStore
        return dist.TCPStore("127.0.0.1", 0, 1, is_master=True, use_libuv=False)
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
