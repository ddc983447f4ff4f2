"""Tell a run that is learning from one that has diverged or overfitted.

A rise in the training loss proves nothing, because the text may just have become harder. It only
makes us look. The weights themselves are judged on a few passages that never change.
"""

import math
from collections import deque
from statistics import fmean

import torch

from ..data import Batch, TrainingData
from ..formats.metrics import iter_metrics
from ..loss import IGNORED
from ..measure.evaluate import scoring
from ..model import GPTModel
from ..planning.values import Plan
from ..precision import Precision

WINDOW = 20  # steps whose losses are averaged
WORSE_THAN_UNTRAINED = 1.0  # nats
COLLAPSE = 2.0  # nats above the lowest loss so far
OVERFIT_SHARE = 0.02  # above the lowest validation loss
PASSAGES, PASSAGE_TOKENS = 7, 128


class Health:
    def __init__(self, vocab_size: int) -> None:
        self.untrained = math.log(vocab_size)
        self.recent: deque[float] = deque(maxlen=WINDOW)
        self.lowest_average = self.lowest_on_passages = math.inf
        self.suspicious_steps = 0  # in a row
        self.is_broken = False  # its output was not finite when it was last judged
        self.averages: dict[int, float] = {}  # at the evaluations

    def add(self, line: dict) -> None:
        if "val_loss" in line and self.recent:
            self.averages[line["step"]] = fmean(self.recent)
        if "train_loss" not in line:
            return
        self.recent.append(line["train_loss"])
        average = fmean(self.recent)
        if len(self.recent) == WINDOW:
            self.lowest_average = min(self.lowest_average, average)
        limit = min(self.untrained + WORSE_THAN_UNTRAINED, self.lowest_average + COLLAPSE)
        self.suspicious_steps = self.suspicious_steps + 1 if average > limit else 0

    def forget_suspicion(self) -> None:
        """The weights were found sound, so the higher loss is this text's normal level."""
        self.suspicious_steps, self.lowest_average = 0, math.inf

    def judge_weights(self, loss: float) -> str:
        """What shows that weights with this loss on the passages have diverged, or ""."""
        if self.lowest_on_passages == math.inf:  # the weights with which the run starts
            self.untrained = max(self.untrained, loss)
        self.is_broken = not math.isfinite(loss)
        if self.is_broken:
            return "the model's output is not finite"
        sign = "the loss on fixed passages of the text"
        self.lowest_on_passages = lowest = min(self.lowest_on_passages, loss)
        if loss > self.untrained + WORSE_THAN_UNTRAINED:
            return f"{sign} is {loss:.3g}, and an untrained model's is {self.untrained:.3g}"
        if loss > lowest + COLLAPSE:
            return f"{sign} has risen from {lowest:.3g} to {loss:.3g}"
        return ""

    def verdict(self, evaluations: list[dict]) -> str:
        """At the end: "overfitted", "diverged" or ""."""
        best, last = min(evaluations, key=lambda line: line["val_loss"]), evaluations[-1]
        if last["val_loss"] <= best["val_loss"] * (1 + OVERFIT_SHARE):
            return ""
        then = self.averages.get(best["step"], min(self.untrained, best["val_loss"]))
        return "overfitted" if fmean(self.recent) < then else "diverged"


def health_so_far(plan: Plan) -> Health:
    """From the log, so that a resumed run knows what came before."""
    health = Health(plan.cfg.model.vocab_size)
    for line in iter_metrics(plan.folder.path) if plan.world.is_main else ():
        health.add(line)
    return plan.world.gather(health)[0]


def fixed_passages(data: TrainingData) -> list[Batch]:
    """Sequences from all through the first epoch, each (1, n). They come from the batches
    themselves, so that targets which the reader has masked do not count."""
    passages = []
    for number in range(PASSAGES):
        step, row = divmod(int((number + 0.5) / PASSAGES * data.windows), data.cfg.batch_size)
        rows = [pair for batch in data.micro_batches(step + 1) for pair in zip(*batch, strict=True)]
        inputs, targets = rows[row % len(rows)]
        for first_counted in (targets != IGNORED).nonzero()[:1].flatten().tolist():
            end = first_counted + PASSAGE_TOKENS
            passages.append((inputs[None, :end].clone(), targets[None, :end].clone()))
    return passages


@torch.no_grad()
def loss_on_passages(model: GPTModel, passages: list[Batch], precision: Precision) -> float:
    """The median, so that no odd passage can decide."""
    if not torch.stack([p.sum() for p in model.parameters()]).isfinite().all():
        return math.nan
    with scoring(model, precision) as score:
        losses = [score(*passage)[0].mean() for passage in passages]
    return torch.stack(losses).cpu().median().item() if losses else 0.0
