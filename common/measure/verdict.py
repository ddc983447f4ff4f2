"""Whether one list of losses is lower than another by more than luck: a paired t-test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from .ratio import student_t

SEED_COUNTS = (*range(3, 21), 25, 30, 40, 50, 70, 100)
FOUR_IN_FIVE = 0.84  # a normal draw stays below this many standard deviations four times in five


@dataclass(frozen=True)
class Verdict:
    verdict: str  # better, worse, unclear or invalid
    reason: str = ""
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    seeds_needed: int | None = None

    def __str__(self) -> str:
        text = "gets no verdict" if self.verdict == "invalid" else f"is {self.verdict}"
        if self.difference is not None:
            text += f": {self.difference:+.4f}"
        if self.low is not None:
            text += f" (95% interval: {self.low:+.4f} to {self.high:+.4f})"
        return f"{text}. {self.reason}".rstrip()


def judge(losses: Sequence[float], baseline: Sequence[float], comparisons: int = 1) -> Verdict:
    """Takes a loss for each seed, in the same order. The more `comparisons` are made, the wider
    each interval is, so that the chance of any false verdict among them stays at 5%."""
    differences = [ours - theirs for ours, theirs in zip(losses, baseline, strict=True)]
    mean, count = fmean(differences), len(differences)
    if count < 2:
        return Verdict("unclear", "One seed cannot tell that from luck: run three or more.", mean)
    spread = math.dist(differences, [mean] * count) / math.sqrt(count - 1)  # standard deviation
    reach = student_t(count - 1, comparisons) * spread / math.sqrt(count)
    interval = mean, mean - reach, mean + reach
    if abs(mean) > reach:
        return Verdict("better" if mean < 0 else "worse", "", *interval)
    if not spread:
        return Verdict("unclear", "Every seed gave the same loss on both sides.", *interval)
    for seeds in (n for n in SEED_COUNTS if n > count):
        if (student_t(seeds - 1, comparisons) + FOUR_IN_FIVE) * spread < abs(mean) * seeds**0.5:
            reason = f"If that difference is real, about {seeds} seeds would settle it."
            return Verdict("unclear", reason, *interval, seeds_needed=seeds)
    return Verdict("unclear", f"It would take over {max(count, 100)} seeds to settle.", *interval)


def leak_verdict(leak: str, in_the_baseline: str) -> Verdict | None:
    if not (leak or in_the_baseline):
        return None
    whose = "Its logits" if leak else "The logits of the model that it is compared with"
    return Verdict("invalid", f"{whose} depend on {leak or in_the_baseline}.")
