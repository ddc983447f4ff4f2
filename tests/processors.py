"""The kinds of CPU on which a run makes different choices, described on whichever CPU is here."""

import json
from types import SimpleNamespace

import torch

from common.measure import kernel_timing
from common.precision import detect_hardware

PLAIN = "plain"
KINDS = [PLAIN, "onednn", "bf16", "bf16+onednn"]


def describe(kind, monkeypatch):
    """The timings go into the test's cache, where its other processes find them too."""
    kernel_timing.timed_gains.cache_clear()
    if kind is None:
        return None
    has = SimpleNamespace(bf16="bf16" in kind, onednn="onednn" in kind)
    real, capabilities = detect_hardware("cpu"), dict(torch.cpu.get_capabilities())
    capabilities |= {"amx_bf16": False, "avx512_bf16": has.bf16}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    gains = {"onednn": 2.0 if has.onednn else 1.0, "fused_attention": 1.0}
    for hardware in (real, detect_hardware("cpu")):
        for name, gain in gains.items():
            kernel_timing.timing_file(hardware, name).write_text(json.dumps({name: gain}))
    return has
