"""The machine to plan for, and how fast it is: by a short timing, or else by assumption."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from ..building.architectures import ARCHITECTURES
from ..config import ModelConfig
from ..distributed import World
from ..kernels.apply import apply_speedups
from ..measure.cards import described_peak
from ..measure.flops import flops_per_token
from ..measure.kernel_timing import remembered
from ..measure.memory import total_bytes
from ..measure.timing import timed
from ..precision import Precision
from ..support.errors import UserError, first_line, is_out_of_memory, warn
from .speedups import default_speedups

ASSUMED_MFU = (0.2, 0.45)  # for a device that is only described, or whose timing failed
# A CPU's timings vary too much to choose a model by, so we assume what a small model makes of one
# core. Its matmuls are too small to gain fully from more cores.
CPU_FLOPS_PER_SECOND, CPU_SCALING = 36e9, 0.75
BUSY_TOKENS = 16_384  # in each GPU's share of a step, so that launching and all-reducing are small
MOST_COPIED_WEIGHTS = 2e7  # to time the optimizer on. A larger model's passes take far longer.


@dataclass(frozen=True)
class Machine:
    precision: Precision
    memory_bytes: int  # for each rank
    ranks: int = 1
    device: torch.device | None = None  # None if only described
    cpu_speedup: float = 1  # over the assumed speed

    @staticmethod
    def of(precision: Precision, world: World) -> "Machine":
        memory = min(world.gather(total_bytes(world.device, world.local_size)))
        return Machine(precision, memory, world.size, world.device)

    @property
    def is_cpu(self) -> bool:
        return self.precision.hardware.backend == "cpu"

    @property
    def usable_bytes(self) -> float:
        """What a default may plan to use. A card may also be driving a desktop and a browser."""
        if not self.precision.hardware.is_gpu:
            return 0.8 * self.memory_bytes
        return max(0.85 * self.memory_bytes - 2e9, 0.5 * self.memory_bytes)

    def flops_per_second(self, model: ModelConfig, world: World) -> float | None:
        """What all ranks together make of a model of this shape. A GPU that is here is timed."""
        peak, rate = described_peak(self.precision), None
        if self.device is not None and self.is_cpu:
            rate = self.cpu_speedup * CPU_FLOPS_PER_SECOND * torch.get_num_threads() ** CPU_SCALING
        elif self.device is not None:
            rate = shape_flops_per_second(model, self.precision, self.device)
        rate = min(world.gather(rate or (peak or 0) * sum(ASSUMED_MFU) / 2))
        sharing = self.is_cpu and self.ranks > world.size  # a plan for ranks on these same cores
        return rate * (1 if sharing else self.ranks) or None

    def flops_in(self, minutes: float, model: ModelConfig, world: World) -> float:
        if rate := self.flops_per_second(model, world):
            return 60 * minutes * rate
        raise UserError(
            f"This plan needs the speed of {self.precision.hardware.name} in "
            f"{self.precision.name}, which is not known. Give --steps, or plan on that machine."
        )


def trial_pass(forward: Callable, inputs: Tensor, targets: Tensor, precision: Precision) -> None:
    with precision.autocast():
        loss = forward(inputs, targets)
    loss.backward()


def seconds_per_call(work: Callable[[], object], seconds: float, world: World) -> float:
    """Repeat `work` for about so many seconds. All ranks make the same calls, and agree."""
    mean = max(world.gather(timed(work, world.device)))
    if 0 < mean < seconds:
        mean = max(world.gather(timed(work, world.device, int(seconds / mean))))
    return mean


def seconds_per_update(optimizer: torch.optim.Optimizer, world: World) -> float:
    """Timed on a copy of the optimizer and of its weights. It is 0 if they are too many to copy."""
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    if sum(weight.numel() for weight in weights) > MOST_COPIED_WEIGHTS:
        return 0.0
    spare = copy.deepcopy(optimizer)
    for weight in (p for group in spare.param_groups for p in group["params"]):
        weight.grad = torch.randn_like(weight) if weight.requires_grad else None
    return seconds_per_call(spare.step, 0.2, world)


@cache
def shape_flops_per_second(
    cfg: ModelConfig, precision: Precision, device: torch.device
) -> float | None:
    """What a device makes of two blocks of this shape, with enough tokens to keep it busy.

    It takes about a second. None means that the timing failed, which has then been said.
    """
    cfg = replace(cfg, n_layers=min(cfg.n_layers, 2))
    name = f"FLOPs a second in {precision.name} of {cfg}"
    return remembered(precision.hardware, name, lambda: _time_a_shape(cfg, precision, device))


def _time_a_shape(cfg: ModelConfig, precision: Precision, device: torch.device) -> float | None:
    best = None
    try:
        model = ARCHITECTURES[cfg.arch](cfg)
        apply_speedups(model, default_speedups(precision), precision)
        model.to(device)
        sequences, seconds = 1, 0.0
        while seconds < 0.1 and (best is None or sequences * cfg.context_length <= BUSY_TOKENS):
            tokens = torch.randint(cfg.vocab_size, (sequences, cfg.context_length)).to(device)
            work = partial(trial_pass, model, tokens, tokens, precision)
            seconds = min(timed(work, device) for _ in range(3))
            best = tokens.numel() * flops_per_token(cfg, cfg.context_length) / seconds
            sequences *= 4
    except RuntimeError as error:
        if best is None or not is_out_of_memory(error):
            failure = f"a short timing of {precision.hardware.name} failed ({first_line(error)})"
            warn(f"{failure}, so the defaults rest on an assumed speed.")
    return best
