"""Measure this machine's three limits, and draw its roofline: python -m bench.roofline"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from common.display.plot import new_axes, save_chart
from common.measure.timing import timed
from common.precision import detect_hardware, select_device


def least_seconds(work: Callable, device: torch.device, calls: int = 1) -> float:
    """Of one call, in the best of several tries."""
    return min(timed(work, device, calls) for _ in range(5))


def draw_roofline(path: Path) -> None:
    device, _ = select_device()
    ones = partial(torch.ones, device=device)
    a, b, small = ones(50_000_000), ones(50_000_000), ones(1)  # a and b are too large for a cache
    overhead = least_seconds(lambda: small + small, device, calls=1000)
    work = {"a + b": (len(a), 3 * a.nbytes, least_seconds(partial(a.add_, b), device))}
    weight = ones(4096, 4096)
    for tokens in (1, 8, 64, 1024):
        x, y = ones(tokens, 4096), ones(tokens, 4096)
        seconds = least_seconds(partial(torch.mm, x, weight.T, out=y), device)
        name = f"matmul,\n{tokens:,} token{'s' if tokens > 1 else ''}"
        work[name] = 2 * tokens * weight.numel(), x.nbytes + weight.nbytes + y.nbytes, seconds
    compute = max(flops / seconds for flops, _, seconds in work.values()) / 1e9
    bandwidth = max(moved / seconds for _, moved, seconds in work.values()) / 1e9

    axes, ends = new_axes(8, 3.8), [0.05, compute / bandwidth, 1000]
    axes.loglog(ends, [min(bandwidth * end, compute) for end in ends], color="0.3")
    axes.text(ends[1], 1.15 * compute, f"compute: {compute:,.0f} GFLOP/s")
    axes.text(0.7, bandwidth, f"memory traffic: {bandwidth:,.0f} GB/s", ha="right")
    for name, (flops, moved, seconds) in work.items():
        point = flops / moved, flops / seconds / 1e9
        axes.plot(*point, "oC0")
        axes.annotate(name, point, (6, -4), textcoords="offset points", va="top", color="C0")
    axes.set(xlabel="FLOPs for each byte moved", ylabel="GFLOP/s", ylim=(None, 2 * compute))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    save_chart(axes, path)
    print(f"{detect_hardware(device).name}, in fp32: {compute:,.0f} GFLOP/s, {bandwidth:,.0f} GB/s")
    print(f"and {1e6 * overhead:.1f} microseconds an operator. Written: {path}")


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    draw_roofline(Path("runs", "roofline.png"))
