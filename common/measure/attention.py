"""Ask a device whether fused attention really acts on it. Where torch has no kernel, the same
call silently computes and stores all the scores."""

from contextlib import suppress

import torch
import torch.nn.functional as F

from ..precision import Precision
from .audit import Audit


def fuses_attention(
    precision: Precision, device: torch.device | None, head_dim: int, dropout: float
) -> bool:
    """In both directions. With no device, the answer is what torch's sources say of that kind."""
    hardware = precision.hardware
    if dropout and hardware.backend not in ("nvidia", "rocm"):
        return False  # see fused_attend
    if device is None:
        if hardware.backend == "nvidia":
            return not (precision.dtype == torch.bfloat16 and precision.emulated)
        return hardware.backend != "mps" or torch.__version__ >= "2.16"
    q, k, v = (torch.ones(1, 2, 64, head_dim).to(device).requires_grad_() for _ in range(3))
    with suppress(RuntimeError), torch.enable_grad(), Audit() as audit:
        with precision.autocast():
            context = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        audit.phase = "backward"
        context.sum().backward()
        operators = [(phase, operator) for phase, operator, _ in audit.flops]
        fused = all("scaled_dot_product" in name and "math" not in name for _, name in operators)
        return fused and {phase for phase, _ in operators} == {"forward", "backward"}
    return False
