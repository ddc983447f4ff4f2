"""Tell a run that is learning from one that has diverged or overfitted."""

import math
from collections import deque
from statistics import fmean

import torch

from ..data import TrainingData
from ..measure.evaluate import evaluating, score_tokens
from ..model import GPTModel
from ..precision import Precision

WINDOW = 20  # steps whose losses are averaged
WORSE_THAN_UNTRAINED = 1.0  # nats
COLLAPSE = 2.0  # nats above the lowest average so far
OVERFIT_SHARE = 0.02  # above the lowest validation loss


class Health:
    """Fed the whole log, so that a resumed run judges as an unbroken one does."""

    def __init__(self, vocab_size: int) -> None:
        self.untrained = math.log(vocab_size)
        self.recent: deque[float] = deque(maxlen=WINDOW)
        self.lowest = math.inf
        self.sick_steps = 0  # in a row
        self.averages: dict[int, float] = {}  # at the evaluations

    def add(self, line: dict) -> None:
        if "val_loss" in line and self.recent:
            self.averages[line["step"]] = fmean(self.recent)
        if "train_loss" not in line:
            return
        if not self.recent:
            self.untrained = max(self.untrained, line["train_loss"])
        self.recent.append(line["train_loss"])
        if len(self.recent) == WINDOW:
            self.lowest = min(self.lowest, fmean(self.recent))
        self.sick_steps = self.sick_steps + 1 if self.symptom() else 0

    def symptom(self) -> str:
        """What the latest steps' losses show, if they show divergence."""
        latest = list(self.recent)[-5:]
        if len(latest) == 5 and min(latest) > self.untrained + WORSE_THAN_UNTRAINED:
            return f"the loss is {latest[-1]:.3g}, and an untrained model's is {self.untrained:.3g}"
        if latest and min(fmean(self.recent), fmean(latest)) > self.lowest + COLLAPSE:
            return f"the loss has risen from {self.lowest:.3g} to {fmean(latest):.3g}"
        return ""

    def judge_weights(self, loss: float) -> str:
        if loss > self.untrained + WORSE_THAN_UNTRAINED:
            return f"the loss is {loss:.3g}, and an untrained model's is {self.untrained:.3g}"
        if self.recent and min(loss, self.recent[-1]) > self.lowest + COLLAPSE:
            return f"the loss has risen from {self.lowest:.3g} to {loss:.3g}"
        return self.symptom()

    def verdict(self, evaluations: list[dict]) -> str:
        """At the end: "overfitted", "diverged" or ""."""
        best, last = min(evaluations, key=lambda line: line["val_loss"]), evaluations[-1]
        if last["val_loss"] <= best["val_loss"] * (1 + OVERFIT_SHARE):
            return ""
        then = self.averages.get(best["step"], min(self.untrained, best["val_loss"]))
        return "overfitted" if fmean(self.recent) < then else "diverged"


@torch.no_grad()
def loss_of_weights(model: GPTModel, data: TrainingData, step: int, precision: Precision) -> float:
    """A step's loss dates from before its update, so it cannot vouch for these weights.

    The lower of two sequences' losses: one odd passage must not keep a good model from being saved.
    """
    if not torch.stack([p.sum() for p in model.parameters()]).isfinite().all():
        return math.nan
    losses = []
    with evaluating(model), precision.autocast():
        for inputs, targets in (data.micro_batches(number)[0] for number in (1, step)):
            hidden = model.hidden(inputs[:1, :256])
            losses.append(score_tokens(model, hidden, targets[:1, :256])[0].mean())
    return torch.stack(losses).min().item()
