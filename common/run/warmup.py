"""The first pass, off the clock. torch.compile, CUDA graphs and DDP set themselves up in it. It
shows whether the micro-batch really fits in memory, and how many steps fit into --minutes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..building.architectures import is_edited
from ..config import RunConfig
from ..data import Batch
from ..display.report import opening_report, row
from ..kernels.cuda_graphs import CudaGraphs
from ..measure.audit import audit_step
from ..model import GPTModel
from ..planning.defaults import fill_minutes
from ..planning.memory import divisors
from ..planning.resume import check_not_past
from ..planning.timing import seconds_per_call, seconds_per_update, trial_pass
from ..support.errors import UserError, first_line, is_out_of_memory
from ..support.shards import is_sharded
from .evaluation import uncompiled
from .runlog import Run


def warm_up(run: Run, forward: Callable[[Tensor, Tensor], Tensor]) -> RunConfig:
    """Print the report, and try a pass. Returns the settings that were found to work.

    They may have a smaller micro-batch, a speed-up less, or the steps that fill --minutes.
    """
    plan, activity = run.plan, "compiling" if run.cfg.speedups.compile else "warm-up"
    with run.clock.aside(activity), _buffers_kept(run.model):
        inputs, targets = plan.data.micro_batches(1)[0]
        with uncompiled(plan):
            run.audit = audit_step(run.model, inputs[:1], targets[:1], plan.precision)
        run.progress.say(opening_report(plan, run.model, run.audit, run.edits, run.warnings) + "\n")
        cfg = _settings_that_work(run, forward)
        cfg = _with_timed_steps(run, forward, cfg) if plan.steps_are_a_guess else cfg
    return run.record(cfg)


@contextmanager
def _buffers_kept(model: GPTModel) -> Iterator[None]:
    """An edited model may count or average in a buffer. Passes that train nothing must not."""
    buffers = dict(model.named_buffers())
    before = {name: buffers[name].clone() for name in model.state_dict() if name in buffers}
    yield
    for name, value in before.items():
        model.get_buffer(name).copy_(value)


def _settings_that_work(run: Run, forward: Any) -> RunConfig:
    plan, model, ddp = run.plan, run.model, hasattr(forward, "no_sync")
    size, on = plan.cfg.micro_batch_size, plan.cfg.speedups
    if on.reuse_memory and not is_sharded(model):
        _make_adamw_state(run.optimizer)
    while True:
        outcomes = plan.world.gather(_try_a_pass(run, forward, size, on.compile))
        if cause := max(compiler_error for _, compiler_error in outcomes):
            run.progress.say(row("Note", f"compile is off, as it failed on this model ({cause})"))
            run.until_the_end.enter_context(uncompiled(plan))
            on = replace(on, compile=False)
        elif not all(fits for fits, _ in outcomes):
            # That makes several passes a step, for which there is no CUDA graph.
            size, on = divisors(size)[-2], replace(on, cuda_graphs=False)
        else:
            break
        if ddp:  # or a rank that failed in forward would wait for the others' buffers
            forward.require_forward_param_sync = False
    if ddp:
        _one_pass(run, forward, plan.data.largest_pass(), size)
        model.zero_grad(set_to_none=is_edited(model))  # as 02 does after each step
    if size != (planned := plan.cfg.micro_batch_size):
        run.progress.say(row("Note", f"{planned} sequences a pass ran out of memory: using {size}"))
    if isinstance(forward, CudaGraphs) and forward.failure:
        run.progress.say(row("Note", f"cuda-graphs is off, as {forward.failure}"))
    if not isinstance(forward, CudaGraphs) or forward.failure:
        on = replace(on, cuda_graphs=False)
    return replace(plan.cfg, micro_batch_size=size, speedups=on)


def _try_a_pass(run: Run, forward: Any, size: int, compiled: bool) -> tuple[bool, str]:
    """Whether it fits in memory, and the compiler's error if there was one."""
    ddp, sharded, outcome = hasattr(forward, "no_sync"), is_sharded(run.model), (True, "")
    try:
        _held_meanwhile = _as_in_a_later_step(run, size, ddp)
        with forward.no_sync() if ddp else nullcontext():  # one rank must be able to fail alone
            _one_pass(run, forward, run.plan.data.largest_pass(), size)
    except (RuntimeError, MemoryError) as error:
        from_the_compiler = compiled and isinstance(error, torch._dynamo.exc.TorchDynamoException)
        if is_out_of_memory(error) and size > 1 and not (run.options.micro_batch_size or sharded):
            outcome = False, ""
        elif is_out_of_memory(error) or not from_the_compiler:
            raise
        elif run.options.compile or sharded:  # 03 cannot try again in the middle of a pass
            message = f"--compile failed on this model ({first_line(error)}). Use --no-compile."
            raise UserError(message) from None
        else:
            outcome = True, first_line(error)
    # DDP expects the gradients that it has seen used.
    run.model.zero_grad(set_to_none=not (ddp and is_edited(run.model)))
    return outcome


def _with_timed_steps(run: Run, forward: Any, cfg: RunConfig) -> RunConfig:
    """A first estimate. The real steps then correct it: see pace.py."""
    plan, world, steps = run.plan, run.world, count(1)
    keeps_gradients = hasattr(forward, "no_sync") and not is_edited(run.model)  # as 02 does
    plan.data.micro_batch_size = cfg.micro_batch_size

    def typical_pass() -> None:
        trial_pass(forward, *plan.data.micro_batches(next(steps))[0], plan.precision)
        run.model.zero_grad(set_to_none=not keeps_gradients)

    passes = cfg.batch_size // world.size // cfg.micro_batch_size
    seconds = passes * seconds_per_call(typical_pass, min(2 * (cfg.minutes or 0), 2), world)
    seconds += 0 if is_sharded(run.model) else seconds_per_update(run.optimizer, world)
    cfg, note = fill_minutes(cfg, plan.options, plan.data.dataset, seconds)
    check_not_past(plan.options, cfg.steps, run.step)
    run.progress.say(row("Length", note))
    return cfg


def _one_pass(run: Run, forward: Callable, batch: Batch, size: int) -> None:
    inputs, targets = batch
    trial_pass(forward, inputs[:size], targets[:size], run.plan.precision)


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


def _as_in_a_later_step(run: Run, size: int, ddp: bool) -> Tensor | None:
    """Take the memory that later passes will find taken: earlier passes' gradients, and (as the
    tensor returned) the optimizer's state."""
    plan, optimizer = run.plan, run.optimizer
    if plan.world.device.type == "cpu" or is_sharded(run.model):
        return None  # untouched memory proves nothing on a CPU, and 03 cannot try again
    accumulating = size * plan.world.size < plan.cfg.batch_size
    state_bytes = 0
    for group in optimizer.param_groups:
        averages = 0 if optimizer.state else 1 if group.get("muon") else 2
        for parameter in (p for p in group["params"] if p.requires_grad):
            if accumulating or ddp:
                parameter.grad = torch.zeros_like(parameter)
            # DDP's buckets stand beside these gradients now, and will hold them later.
            state_bytes += max(averages - ddp, 0) * parameter.nbytes
    return torch.empty(state_bytes, dtype=torch.uint8, device=plan.world.device)
