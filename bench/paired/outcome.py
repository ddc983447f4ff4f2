"""What the turns against a peer came to: the same figures and table for every comparison."""

from common.measure.memory import gigabytes
from common.measure.ratio import paired_ratio

from ..launch import Timings, median_and_range, titled_table
from .turns import Call, take_turns


def outcome(ours: Timings, theirs: Timings) -> dict:
    """Each peer runs in other minutes, so it is compared only with our latest turns."""
    speeds = ours.medians[-len(theirs.rounds) :], theirs.medians
    by_round = [a / b for a, b in zip(*speeds, strict=True)]
    result: dict = {"speed": by_round[0], "low": None, "high": None, "pairs": len(by_round)}
    if len(by_round) > 1:
        ratio = paired_ratio(*speeds)
        result.update(speed=ratio.gain, low=ratio.low, high=ratio.high, resolved=ratio.is_within())
    if theirs.peak_memory_bytes:  # Two functions of one process have no peaks of their own.
        peaks = ours.peak_memory_bytes, theirs.peak_memory_bytes
        result.update(peak_memory_bytes=peaks, memory=peaks[0] / peaks[1])
    return result | {"by_round": by_round, "ours": speeds[0], "theirs": speeds[1]}


def gain_text(result: dict) -> str:
    interval = " ({low:.2f} to {high:.2f})" if result["low"] else ""
    return ("{speed:.2f}x" + interval).format(**result)


def outcome_table(title: str, unit: str, by_peer: dict[str, dict]) -> str:
    rows = []
    for name, result in by_peer.items():
        style = ",.0f" if max(result["ours"]) > 100 else ".2f"
        speeds = [median_and_range(result[side], style) for side in ("ours", "theirs")]
        peaks = " against ".join(map(gigabytes, result.get("peak_memory_bytes", ())))
        rows.append((name, *speeds, peaks or "not measured", gain_text(result)))
    header = "Peer", f"Our {unit}/s (range)", "The peer's", "Peak memory", "Speed (95% interval)"
    return titled_table(title, header, rows)


def against_transformers(title: str, unit: str, ours: Call, peer: Call, rounds: int | None) -> dict:
    take_turns(ours, peer, rounds=rounds)
    result = outcome(ours.timings, peer.timings)
    print(outcome_table(title, unit, {"transformers": result}), flush=True)
    return result
