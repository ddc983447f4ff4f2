"""Where a CPU offers two kernels for one job, time both. The answer is remembered, so that the
same command makes the same choice tomorrow."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from ..config import ModelConfig, Speedups
from ..kernels.apply import apply_speedups
from ..kernels.onednn import onednn_available, onednn_mm
from ..model import MultiHeadAttention
from ..precision import Hardware, Precision, choose_precision, detect_hardware
from ..support.errors import UserError
from ..support.storage import cache_folder, checksum, write_text
from .timing import in_turns

MARGIN = 1.25  # torch's own choice stands, unless the other is clearly faster
# Other programs distort a timing, and we do not always see them. So none is kept for good.
BUSY_PERCENT, SECONDS_KEPT, SECONDS_KEPT_IF_BUSY = 30, 7 * 24 * 3600, 60


@cache
def timed_gains(precision: Precision) -> dict[str, float]:
    """How many times as fast each speed-up in doubt makes its operation, on this very CPU."""
    if precision.hardware != detect_hardware("cpu") or precision.emulated:
        return {}
    if precision.name == "bf16":
        name, forms = "fused_attention", _attention_forms
    elif precision.name == "fp32" and onednn_available():
        name, forms = "onednn", _onednn_forms
    else:
        return {}

    @torch.enable_grad()
    def gain() -> float:
        """From the best of several turns each, as noise only ever adds time."""
        turns = in_turns(*forms(), torch.device("cpu"), seconds=0.3)
        return round(min(old for old, _ in turns) / min(new for _, new in turns), 2)

    return {name: remembered(precision.hardware, name, gain) or 1.0}


def remembered(hardware: Hardware, name: str, measure: Callable[[], float | None]) -> float | None:
    """The timing of this name from the cache, or else a new one. A failed one is not kept."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, UserError):
        file = timing_file(hardware, name)
        kept, age = json.loads(file.read_bytes()), time.time() - file.stat().st_mtime
        if age < (SECONDS_KEPT_IF_BUSY if kept.get("busy") else SECONDS_KEPT):
            return float(kept[name])
    busy = psutil.cpu_percent(interval=0.1) > BUSY_PERCENT  # while this process sleeps
    if value := measure():
        with suppress(OSError, UserError):  # a cache that cannot be written costs only this timing
            write_text(timing_file(hardware, name), json.dumps({name: value, "busy": busy}))
    return value


def timing_file(hardware: Hardware, name: str) -> Path:
    return cache_folder("timings-v2") / checksum(repr((hardware, torch.__version__, name)))[:16]


def _onednn_forms() -> tuple[Callable, Callable]:
    x, weight = (torch.randn(rows, 512, generator=torch.Generator()) for rows in (1024, 512))
    return lambda: x @ weight.T, lambda: onednn_mm(x, weight.T)


def _attention_forms() -> tuple[Callable, Callable]:
    """At a long context, because with a short one attention is little of the step."""
    plain, fused = (MultiHeadAttention(ModelConfig(1, 256, 256, 4, 1)) for _ in range(2))
    on = Speedups(fused_attention=True)
    apply_speedups(fused, on, choose_precision(detect_hardware("cpu"), "bf16"))
    qkv = torch.randn(3, 1, 8, 1024, 64, generator=torch.Generator()).bfloat16().requires_grad_()
    return lambda: plain.attend(*qkv).sum().backward(), lambda: fused.attend(*qkv).sum().backward()
