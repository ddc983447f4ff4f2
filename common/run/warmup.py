"""The first pass, off the clock: torch.compile and DDP set themselves up in it, and it shows
whether the micro-batch really fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.cuda_graphs import CudaGraphs
from ..model import GPTModel
from ..support.errors import UserError, first_line, is_out_of_memory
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


def warm_up(plan: Plan, model: GPTModel, optimizer: torch.optim.Optimizer, forward: Any) -> str:
    """If a default micro-batch runs out of memory, the plan gets a smaller one. Returns a note."""
    first, ddp = plan.cfg.micro_batch_size, hasattr(forward, "no_sync")
    if plan.cfg.speedups.reuse_memory and not is_sharded(model):
        _make_adamw_state(optimizer)
    notes = []
    while True:
        smaller = divisors(plan.cfg.micro_batch_size)[:-1]
        fits = True
        try:
            with forward.no_sync() if ddp else nullcontext():  # one rank must be able to fail alone
                _one_pass(plan, forward, _as_in_a_later_step(plan, model, optimizer, ddp))
        except (RuntimeError, MemoryError) as error:
            if plan.cfg.speedups.compile and _is_a_compilers(error) and plan.world.size == 1:
                notes.append(_go_on_uncompiled(plan, error))
                continue
            fixed = plan.output.micro_batch_size or not smaller or is_sharded(model)
            if fixed or not is_out_of_memory(error):
                raise
            fits = False
        model.zero_grad()
        if all(plan.world.gather(fits)):
            break
        plan.cfg = plan.data.cfg = replace(plan.cfg, micro_batch_size=smaller[-1])
        if ddp:  # or a rank that failed in forward would wait for the others' buffers
            forward.require_forward_param_sync = False
    if ddp:
        _one_pass(plan, forward, None)
        model.zero_grad(set_to_none=False)  # they are now views of DDP's buckets
    if (size := plan.cfg.micro_batch_size) != first:
        notes.append(f"{first} sequences a pass ran out of memory: using {size}")
    if isinstance(forward, CudaGraphs) and forward.failure:
        _leave_off(plan, "cuda_graphs")
        notes.append(f"cuda-graphs is off, as recording a pass failed ({forward.failure})")
    return "; ".join(notes)


def _is_a_compilers(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) and not is_out_of_memory(error)


def _go_on_uncompiled(plan: Plan, error: Exception) -> str:
    if plan.args.compile:
        raise UserError(f"--compile failed on this model ({first_line(error)}). Leave it out.")
    torch.compiler.set_stance("force_eager")  # until the run ends
    _leave_off(plan, "compile")
    return f"compile is off, as it failed on this model ({first_line(error)})"


def _leave_off(plan: Plan, name: str) -> None:
    speedups = replace(plan.cfg.speedups, **{name: False})
    plan.cfg = plan.data.cfg = replace(plan.cfg, speedups=speedups)


def _make_adamw_state(optimizer: torch.optim.Optimizer) -> None:
    """The zeros that AdamW's first step would make. Made then, they would be scattered between
    the gradients, and leave the heap in pieces too small for the next step's activations."""
    if not isinstance(optimizer, torch.optim.AdamW) or optimizer.state:
        return
    for group in optimizer.param_groups:
        for weight in () if group.get("muon") or group["amsgrad"] else group["params"]:
            if weight.requires_grad:
                averages = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[weight].update(step=torch.zeros(()), **averages)


def _one_pass(plan: Plan, forward: Forward, held_meanwhile: Tensor | None) -> None:
    with plan.precision.autocast():
        loss = forward(*plan.data.micro_batches(1)[0])
    loss.backward()


def _as_in_a_later_step(
    plan: Plan, model: GPTModel, optimizer: torch.optim.Optimizer, ddp: bool
) -> Tensor | None:
    """Take the memory that later passes will find taken: earlier passes' gradients, and (as the
    tensor returned) the optimizer's state."""
    if plan.world.device.type == "cpu" or is_sharded(model):
        return None  # untouched memory proves nothing on a CPU, and 03 cannot try again
    accumulating = plan.cfg.micro_batch_size * plan.world.size < plan.cfg.batch_size
    state_bytes = 0
    for group in optimizer.param_groups:
        averages = 0 if optimizer.state else 1 if group.get("muon") else 2
        for parameter in (p for p in group["params"] if p.requires_grad):
            if accumulating or ddp:
                parameter.grad = torch.zeros_like(parameter)
            # DDP's buckets stand beside these gradients now, and will hold them later.
            state_bytes += max(averages - ddp, 0) * parameter.nbytes
    return torch.empty(state_bytes, dtype=torch.uint8, device=plan.world.device)
