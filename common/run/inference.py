"""Put a stored model on a device, ready to sample from or to score with."""

from dataclasses import replace

import torch

from ..formats.weights import load_pretrained
from ..config import Speedups
from ..formats.architectures import model_with
from ..kernels.apply import apply_speedups
from ..model import GPTModel
from ..precision import Precision, choose_precision, detect_hardware
from ..text.tokenizer import Tokenizer
from .speedups import default_speedups

INFERENCE = Speedups(mask_on_the_fly=True, native_layers=True, fused_attention=True)


def inference_precision(device: torch.device, request: str) -> Precision:
    """Here `auto` is fp32, so that a model gives the same text and score on every machine."""
    precision = choose_precision(detect_hardware(device), "fp32" if request == "auto" else request)
    precision.apply()
    return precision


def open_model(
    name: str,
    precision: Precision,
    device: torch.device,
    n_heads: int | None = None,
    tokenizer_name: str | None = None,
) -> tuple[GPTModel, Tokenizer]:
    stored = load_pretrained(name, n_heads, tokenizer_name)
    speedups = replace(INFERENCE, onednn=default_speedups(precision).onednn)
    model = model_with(stored.cfg, stored.weights)
    apply_speedups(model, speedups, precision)
    return model.to(device).eval(), stored.tokenizer
