"""The first pass, off the clock: torch.compile and DDP set themselves up in it, and it shows
whether the micro-batch really fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from ..model import GPTModel
from ..support.errors import is_out_of_memory
from ..support.shards import is_sharded
from .plan import Plan
from .settings import divisors

Forward = Callable[[Tensor, Tensor], Tensor]


@contextmanager
def buffers_kept(model: GPTModel) -> Iterator[None]:
    """An edited model may count or average in a buffer. Passes that train nothing must not."""
    buffers = dict(model.named_buffers())
    before = {name: buffers[name].clone() for name in model.state_dict() if name in buffers}
    yield
    for name, value in before.items():
        model.get_buffer(name).copy_(value)


def warm_up(plan: Plan, model: GPTModel, optimizer: torch.optim.Optimizer, forward: Forward) -> str:
    """If a default micro-batch runs out of memory, the plan gets a smaller one. Returns a note."""
    first = plan.cfg.micro_batch_size
    no_sync = getattr(forward, "no_sync", None)  # DDP: one rank must be able to fail alone
    while True:
        smaller = divisors(plan.cfg.micro_batch_size)[:-1]
        fits = True
        try:
            with no_sync() if no_sync else nullcontext():
                _one_pass(plan, forward, _still_to_allocate(plan, model, optimizer))
        except (RuntimeError, MemoryError) as error:
            fixed = plan.output.micro_batch_size or not smaller or is_sharded(model)
            if fixed or not is_out_of_memory(error):
                raise
            fits = False
        model.zero_grad()
        if all(plan.world.gather(fits)):
            break
        plan.cfg = plan.data.cfg = replace(plan.cfg, micro_batch_size=smaller[-1])
    if no_sync:
        _one_pass(plan, forward, 0)
        model.zero_grad(set_to_none=False)  # they are now views of DDP's buckets
    size = plan.cfg.micro_batch_size
    return "" if size == first else f"{first} sequences a pass ran out of memory: using {size}"


def _one_pass(plan: Plan, forward: Forward, reserved_bytes: int) -> None:
    reserved = torch.empty(reserved_bytes, dtype=torch.uint8, device=plan.world.device)
    with plan.precision.autocast():
        loss = forward(*plan.data.micro_batches(1)[0])
    loss.backward()
    del reserved


def _still_to_allocate(plan: Plan, model: GPTModel, optimizer: torch.optim.Optimizer) -> int:
    """What later passes will find taken: the optimizer's state, and earlier passes' gradients."""
    if plan.world.device.type == "cpu" or is_sharded(model):
        return 0  # untouched memory proves nothing on a CPU, and 03 cannot try again
    accumulating = plan.cfg.micro_batch_size * plan.world.size < plan.cfg.batch_size
    total = 0
    for group in optimizer.param_groups:
        averages = 0 if optimizer.state else 1 if group.get("muon") else 2
        total += (averages + accumulating) * sum(
            p.nbytes for p in group["params"] if p.requires_grad
        )
    return total
