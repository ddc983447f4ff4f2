"""Put a stored model on a device, ready to sample from or to score with."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ..distributed import World
from ..formats.edits import load_edit
from ..formats.weights import as_trained, load_pretrained
from ..kernels.apply import INFERENCE, apply_speedups
from ..measure.evaluate import Score, evaluate
from ..model import GPTModel
from ..planning.problem import check_context
from ..planning.speedups import default_speedups
from ..precision import Precision, choose_precision, detect_hardware
from ..support.errors import UserError, printable
from ..text.dataset import open_corpus
from ..text.request import DataRequest
from ..text.tokenizer import Tokenizer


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
    edit: Path | Callable | None = None,
) -> tuple[GPTModel, Tokenizer]:
    stored = load_pretrained(name, n_heads, tokenizer_name)
    model, warning = as_trained(stored, load_edit(edit, stored.edits), name)
    if warning:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    apply_speedups(model, replace(INFERENCE, onednn=default_speedups(precision).onednn), precision)
    return model.to(device).eval(), stored.tokenizer


def score_text(
    model: GPTModel,
    tokenizer: Tokenizer,
    request: DataRequest,
    context_length: int | None,
    precision: Precision,
    world: World,
    batch_size: int | None = None,
) -> tuple[Score, list[str]]:
    """The score of the whole text, and notes on how it was read."""
    window = check_context(context_length or model.cfg.context_length, model.cfg)
    with world.fail_together(patient=True):
        corpus = open_corpus(request, tokenizer)
    if len(corpus.tokens) < 2:
        raise UserError(f"{corpus.label} is too short: found 1 token, and scoring needs 2.")
    where = precision, world, batch_size or max(2048 // window, 1)
    lengths = tokenizer.byte_lengths
    score = evaluate(model, corpus.tokens, window, *where, show_bar=True, byte_lengths=lengths)
    return score, corpus.notes
