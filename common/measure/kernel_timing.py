"""Where a CPU offers two kernels for one job, time both. The answer is remembered, so that the
same command makes the same choice tomorrow."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from ..config import ModelConfig
from ..faster import fuse_attention
from ..kernels.onednn import onednn_available, onednn_mm
from ..model import MultiHeadAttention
from ..precision import Hardware, Precision, detect_hardware
from ..support.errors import UserError
from ..support.storage import cache_folder, write_text

MARGIN = 1.25  # torch's own choice stands, unless the other is clearly faster


@cache
def timed_gains(precision: Precision) -> dict[str, float]:
    """How many times as fast each speed-up in doubt makes its operation, on this very CPU."""
    if precision.hardware != detect_hardware("cpu") or precision.emulated:
        return {}
    if precision.name == "bf16":
        name, measure = "fused_attention", _attention_gain
    elif precision.name == "fp32" and onednn_available():
        name, measure = "onednn", _onednn_gain
    else:
        return {}
    with suppress(OSError, ValueError, TypeError, KeyError, UserError):
        return {name: float(json.loads(timing_file(precision.hardware, name).read_bytes())[name])}
    gains = {name: round(measure(), 2)}
    with suppress(OSError, UserError):  # a cache that cannot be written costs only this timing
        write_text(timing_file(precision.hardware, name), json.dumps(gains))
    return gains


def timing_file(hardware: Hardware, name: str) -> Path:
    key = hashlib.sha256(repr((hardware, torch.__version__, name)).encode()).hexdigest()
    return cache_folder("timings-v1") / key[:16]


def _onednn_gain() -> float:
    x, weight = _random(1024, 512), _random(512, 512)
    return _gain(lambda: x @ weight.T, lambda: onednn_mm(x, weight.T))


def _attention_gain() -> float:
    plain, fused = (MultiHeadAttention(ModelConfig(1, 256, 256, 4, 1)) for _ in range(2))
    fuse_attention(fused)
    qkv = _random(3, 2, 4, 256, 64).bfloat16().requires_grad_()
    with torch.enable_grad():
        return _gain(
            lambda: plain.attend(*qkv).sum().backward(), lambda: fused.attend(*qkv).sum().backward()
        )


def _gain(without: Callable[[], object], with_it: Callable[[], object]) -> float:
    """The best of several turns each, as noise only ever adds time."""
    best = [float("inf")] * 2
    for _ in range(15):
        for side, work in enumerate((without, with_it)):
            start = time.perf_counter()
            work()
            best[side] = min(best[side], time.perf_counter() - start)
    return best[0] / best[1]


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
