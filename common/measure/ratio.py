"""From the speeds of pairs of turns to one ratio, and to how well it is known."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from statistics import fmean, stdev

RESOLUTION = 0.05  # A ratio is resolved once its interval reaches no further than this either way.
SLICES = 2000  # of the area under Student's distribution


@dataclass(frozen=True)
class Ratio:
    """How many times as fast one program is as another, with its 95% interval."""

    gain: float
    low: float
    high: float
    pairs: int

    def is_within(self, share: float = RESOLUTION) -> bool:
        return self.high <= self.gain * (1 + share)  # The lower end is always the nearer one.

    def __str__(self) -> str:
        return f"{self.gain:.2f}x ({self.low:.2f} to {self.high:.2f})"


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    """Takes the speeds of two or more pairs of turns.

    It averages logarithms, so that twice as fast and half as fast cancel. Another program may
    interrupt a turn, so the highest and the lowest fifth are left out of that mean. The interval is
    Tukey and McLaughlin's for such a trimmed mean.
    """
    logs = sorted(math.log(a / b) for a, b in zip(ours, theirs, strict=True))
    count, cut = len(logs), len(logs) // 5
    kept = logs[cut : count - cut]
    spread = stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    error = spread * math.sqrt((count - 1) / (len(kept) * (len(kept) - 1)))
    middle, reach = fmean(kept), student_t(len(kept) - 1) * error
    return Ratio(math.exp(middle), math.exp(middle - reach), math.exp(middle + reach), count)


@cache
def student_t(degrees: int, comparisons: int = 1) -> float:
    """How many standard errors a 95% interval reaches either way. Several comparisons share the
    other 5%, which is Bonferroni's correction."""
    # Written as sqrt(degrees) * tan(angle), Student's t has the density cos(angle)^(degrees - 1).
    width = math.pi / 2 / SLICES
    areas = list(accumulate(math.cos((n + 0.5) * width) ** (degrees - 1) for n in range(SLICES)))
    wanted = areas[-1] * (1 - 0.05 / comparisons)
    n = bisect_left(areas, wanted)
    angle = (n + (wanted - areas[n - 1]) / (areas[n] - areas[n - 1])) * width
    return math.sqrt(degrees) * math.tan(angle)
