"""The processes of a run. One process is simply rank 0 of 1, so callers need no branches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .precision import select_device
from .support.errors import NETWORK_ADVICE, UserError, first_line
from .support.rendezvous import fresh_store, private_store

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks on this machine
    note: str = ""  # for the report
    patient_group: Any = None  # the same ranks again, but they wait up to a week for each other

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """The sum over all ranks, on the CPU. Python waits for a GPU only if `values` is on it."""
        return self.sum_on_device(values.cpu())

    def sum_on_device(self, values: Tensor) -> Tensor:
        """The sum over all ranks, in place. It stays on the GPU, so Python does not wait."""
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
    def fail_together(self, patient: bool = False) -> Iterator[None]:
        """An error on one rank is raised on all, so that none is left waiting for it.

        `patient` is for work that may take hours, such as tokenising. It never times out.
        """
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        if patient and self.patient_group is not None:
            dist.all_reduce(torch.zeros(1), group=self.patient_group)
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
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    count = torch.accelerator.device_count() if device_request != "cpu" else 0
    if 0 < local_rank < count:  # before select_device, or every rank would try out GPU 0
        torch.accelerator.set_device_index(local_rank)
    if device_request == "auto" and count and size > 1:  # no rank may fall back to the CPU alone
        device_request = str(torch.accelerator.current_accelerator())
    device, note = select_device(device_request)
    if device.type == "mps" and size == 1:  # DDP cannot wrap a model there, even alone
        yield World(device, note="DDP does not support MPS: training as one plain process")
        return
    device, idle = place_rank(device, local_rank, local_size, count)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    timeout = timedelta(seconds=timeout_seconds)
    backend = backend_for(device)
    try:
        store = fresh_store(timeout) if launched else private_store()
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    except RuntimeError as error:
        raise UserError(
            f"The ranks could not connect ({first_line(error)}). Check that every machine was "
            "started and can reach the others. On one machine, try --local-addr 127.0.0.1. "
            + NETWORK_ADVICE
        ) from None
    try:
        yield World(device, rank, size, local_size, note or idle, patient_group)
    except BaseException:
        if size == 1:  # with several ranks, closing could wait for ever for a dead one
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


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
    if device.type == "xpu" and not dist.is_xccl_available():
        raise UserError("This build of torch has no XCCL, which DDP needs on Intel GPUs. Use 01.")
    return "cpu:gloo,xpu:xccl" if device.type == "xpu" else "gloo"  # Windows has no NCCL
