"""Each step's line of metrics.jsonl. Reading a loss makes Python wait for the GPU, so the numbers
stay on the device until several steps' are read together."""

import math

import torch
from torch import Tensor

from ..distributed import World
from ..measure.timing import Clock
from ..planning.values import Plan
from ..support.shards import whole


class StepLog:
    def __init__(self, plan: Plan, clock: Clock, scaler: torch.amp.GradScaler | None) -> None:
        self.plan, self.clock, self.scaler = plan, clock, scaler
        self._unread: list[tuple[int, float, Tensor]] = []

    def add(self, step: int, lr: float, loss: Tensor, grad_norm: Tensor | None) -> None:
        loss = loss.detach().float()
        norm = loss * math.nan if grad_norm is None else whole(grad_norm).float()
        scale = self.scaler.scale(torch.ones_like(loss)) if self.scaler else loss
        self._unread.append((step, lr, torch.stack([loss, norm, scale])))

    def read(self, world: World) -> list[dict]:
        """The lines of the steps since the last reading, averaged over the ranks."""
        if not self._unread:
            return []
        steps, rates, numbers = zip(*self._unread, strict=True)
        values = world.sum(torch.stack(numbers).cpu().double()) / world.size
        self._unread, lines, tokens_up_to = [], [], self.plan.data.tokens_up_to
        self.clock.lap(-tokens_up_to(steps[0] - 1) + tokens_up_to(steps[-1]))
        speed = self.clock.laps[-1][0] / self.clock.laps[-1][1]
        for step, lr, (loss, norm, scale) in zip(steps, rates, values.tolist(), strict=True):
            line = {"step": step, "tokens": tokens_up_to(step), "train_loss": loss, "lr": lr}
            line |= {"grad_norm": norm if math.isfinite(norm) else None, "tokens_per_second": speed}
            lines.append(line | ({"loss_scale": scale} if self.plan.precision.loss_scaling else {}))
        return lines
