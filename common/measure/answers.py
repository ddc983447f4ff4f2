"""How good a model's answers are, and whether one model's are better than another's."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev

from .ratio import student_t

MOST_LABELS, LONGEST_LABEL, RECORDS_PER_LABEL = 20, 40, 3


def labels_of(wanted: Sequence[str]) -> list[str]:
    """The right answers, if they are a few short ones that come up again and again. Or []."""
    labels = sorted(set(wanted))
    are_few = 2 <= len(labels) <= min(MOST_LABELS, len(wanted) / RECORDS_PER_LABEL)
    are_names = all(len(x) <= LONGEST_LABEL and len(x.split()) <= 4 for x in labels)
    return labels if are_few and are_names and not any(map(_is_json, labels)) else []


def score_answers(given: Sequence[str], wanted: Sequence[str]) -> dict:
    pairs = list(zip(given, wanted, strict=True))
    exact = sum(a == b for a, b in pairs)
    low, high = _wilson_interval(exact, len(pairs))
    score = {"records": len(pairs), "exact": exact, "exact_low": low, "exact_high": high}
    score["chrf"] = fmean(chrf(a, b) for a, b in pairs)
    if structured := [(a, b) for a, b in pairs if _is_json(b)]:
        valid = [(a, b) for a, b in structured if _is_json(a)]
        score |= {"json_records": len(structured), "valid_json": len(valid)}
        score["equal_json"] = sum(json.loads(a) == json.loads(b) for a, b in valid)
    return score


def compare_answers(given: Sequence[str], baseline: Sequence[str], wanted: Sequence[str]) -> dict:
    """Record by record, because both models find the same records hard."""
    rows = list(zip(given, baseline, wanted, strict=True))
    won = sum(ours == right != theirs for ours, theirs, right in rows)
    lost = sum(theirs == right != ours for ours, theirs, right in rows)
    # McNemar's test: between equal models, each of those records is the toss of a coin.
    tail = sum(math.comb(won + lost, count) for count in range(min(won, lost) + 1))
    gains = [chrf(ours, right) - chrf(theirs, right) for ours, theirs, right in rows]
    gain, count = fmean(gains), len(gains)
    reach = student_t(count - 1) * stdev(gains) / math.sqrt(count) if count > 1 else 200
    return {
        "won": won,
        "lost": lost,
        "p_value": min(2 * tail / 2 ** (won + lost), 1.0),
        "chrf_gain": gain,
        "chrf_gain_low": max(gain - reach, -100),
        "chrf_gain_high": min(gain + reach, 100),
    }


def chrf(given: str, wanted: str) -> float:
    """From 0 to 100: credit for the runs of 1 to 6 characters that both have (Popović, 2015)."""
    texts = "".join(given.split()), "".join(wanted.split())
    precisions, recalls = [], []
    for n in range(1, min(6, *map(len, texts)) + 1):
        ours, right = (Counter(t[i : i + n] for i in range(len(t) - n + 1)) for t in texts)
        shared = (ours & right).total()
        precisions.append(shared / ours.total())
        recalls.append(shared / right.total())
    if not any(precisions):
        return 0.0
    precision, recall = fmean(precisions), fmean(recalls)
    return 100 * 5 * precision * recall / (4 * precision + recall)  # recall counts twice as much


def _wilson_interval(hits: int, count: int) -> tuple[float, float]:
    """The 95% interval of a share. Unlike the usual one, it holds near 0 and 1 too."""
    z = 1.96
    middle, reach = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max((middle - reach) / (count + z**2), 0), min((middle + reach) / (count + z**2), 1)


def _is_json(text: str) -> bool:
    """An object or a list. A bare number is JSON too, but nobody means it as that."""
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
