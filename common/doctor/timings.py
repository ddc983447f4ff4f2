"""Say what a step's time was spent on, from the stacks that were sampled in it.

The trace shows what happens below each line of the loop. If all that happens below a line is
making a batch, then any time spent below that line is time for data, even if it was spent asleep.
"""

from collections import Counter, defaultdict
from statistics import fmean, median

import torch

from ..measure.probe import matmul_rate
from .findings import Evidence
from .places import Place, Stack
from .steps import BETWEEN, Step

PHASES = ("data", "forward", "backward", "optimizer", "evaluation", "other")


class Timings:
    def __init__(self) -> None:
        self.every: list[Step] = []
        self.plain: list[Step] = []  # the script as it is
        self.later: list[Step] = []  # with no remedy on but the allocator's
        self._below: dict[tuple[Place, ...], set[str]] = defaultdict(set)  # phases, by call path
        self._forward_lines: set[Place] = set()

    def learn(self, phase: str, stack: Stack) -> None:
        for depth in range(1, len(stack.places) + 1):
            self._below[stack.places[:depth]].add(phase)
        if phase == "forward":
            self._forward_lines.add(stack.innermost)

    def add(self, step: Step) -> Step:
        """The model's code, when it is reached by a path that does not train, is an evaluation."""
        for stack, _ in step.samples:
            is_in_model = stack.module_depth or stack.compiled_depth
            runs_model = is_in_model or stack.innermost in self._forward_lines
            if runs_model and self._locate(stack)[0] == "other":
                self.learn("evaluation", stack)
        self.every.append(step)
        return step

    def _locate(self, stack: Stack) -> tuple[str, int]:
        """The phase, and the depth at which the stack leaves the training loop."""
        places = stack.places[: stack.compiled_depth or None]  # the compiler's lines are its own
        below = [self._below[places[: n + 1]] for n in range(len(places))] or [set()]
        depth = min(1 + sum(bool(p & {"backward", "optimizer"}) for p in below), len(below))
        phases = below[depth - 1]
        if "forward" in phases:  # a function may both fetch the batch and run the model
            return "data" if {"data"} in below[depth:] else "forward", depth
        if "evaluation" in phases:
            return "evaluation", depth
        return "data" if "data" in phases or stack.iterator_depth >= depth else "other", depth

    def split(self, step: Step) -> dict[str, float]:
        """Seconds, by phase."""
        seconds = {phase: step.seconds.get(phase, 0.0) for phase in PHASES}
        sampled = sum(weight for _, weight in step.samples)
        for stack, weight in step.samples:
            seconds[self._locate(stack)[0]] += step.seconds[BETWEEN] * weight / sampled
        if not sampled:  # over in less than a millisecond
            seconds["forward"] += step.seconds[BETWEEN]
        return seconds

    def mean_step(self) -> dict[str, float]:
        """Evaluations are rare, so they are sought in every step."""
        plain, every = ([self.split(step) for step in steps] for steps in (self.plain, self.every))
        return {p: fmean(s[p] for s in (every if p == "evaluation" else plain)) for p in PHASES}

    def training_seconds(self, step: Step) -> float:
        return step.total - self.split(step)["evaluation"]

    def base(self) -> float:
        """The seconds of a step, against which a saving is measured."""
        return median(map(self.training_seconds, self.later or self.plain))

    def busiest_line(self, phase: str) -> Place:
        """Of an evaluation, the line that calls it."""
        samples: Counter[Place] = Counter()
        for stack, _ in (sample for step in self.every for sample in step.samples):
            its_phase, depth = self._locate(stack)
            samples[stack.own(depth if phase == "evaluation" else 0)] += its_phase == phase
        return samples.most_common(1)[0][0]


def find_limit(seen: Evidence, seconds: dict[str, float]) -> dict:
    """Sorts a step's time into matmuls, other large operators, data and what is left: overhead."""
    total, matmuls = sum(seconds.values()) - seconds["evaluation"], seen.matmuls()
    kernels = [op for op in seen.operators if op.bytes_moved and op.phase != "data"]
    launch = sorted(op.seconds for op in kernels)[len(kernels) // 10]  # that of the smallest ones
    compute = sum(max(op.seconds - launch, 0) for op in matmuls if op.flops > 2e6)
    large = [op for op in kernels if not op.flops and op.bytes_moved > 1e5]
    memory = min(sum(op.seconds - launch for op in large), total - seconds["data"] - compute)
    parts = {"compute": compute, "memory traffic": memory, "data": seconds["data"]}
    parts["overhead"] = total - sum(parts.values())
    dtype = matmuls[0].dtype if matmuls[0].dtype.itemsize > 1 else torch.bfloat16
    rate = matmul_rate(torch.mm, seen.device, dtype if seen.is_native(dtype) else torch.float32)
    return {
        "limit": max(parts, key=lambda part: parts[part]),
        "flops_per_second": sum(op.flops for op in matmuls) / total,
        "matmul_flops_per_second": max(rate, *(op.flops / op.seconds for op in matmuls)),
    }
