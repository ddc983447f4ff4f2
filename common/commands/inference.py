"""Put a stored model on a device, ready to sample from or to score with."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ..distributed import World
from ..formats.weights import as_trained, load_pretrained
from ..kernels.apply import INFERENCE, apply_speedups
from ..kernels.choose import tune_for_sampling
from ..measure.evaluate import Score, evaluate, evaluate_answers
from ..model import GPTModel
from ..planning.defaults import check_context
from ..planning.speedups import default_speedups
from ..precision import Precision, choose_precision, detect_hardware
from ..support.errors import UserError
from ..text.chat.dataset import read_instructions
from ..text.chat.template import with_template
from ..text.corpus import find_sources
from ..text.dataset import open_corpus
from ..text.request import DataRequest
from ..text.tokenizer import Tokenizer

LONGEST_DEFAULT_WINDOW = 8192  # an open model may allow 131,072, which would take hours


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
    allow_missing_edits: bool = False,
) -> tuple[GPTModel, Tokenizer]:
    stored = load_pretrained(name, n_heads, tokenizer_name)
    model = as_trained(stored, edit, name, allow_missing_edits)
    on = replace(INFERENCE, onednn=default_speedups(precision).onednn)
    apply_speedups(model, on, precision)
    tune_for_sampling(model, precision, on.onednn)
    vars(model)["_base"] = stored.base  # an export of its adapters names it
    return model.to(device).eval(), stored.tokenizer


def scoring_window(model: GPTModel, context_length: int | None) -> int:
    usual = min(model.cfg.context_length, LONGEST_DEFAULT_WINDOW)
    return check_context(context_length or usual, model.cfg)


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
    window, lengths = scoring_window(model, context_length), tokenizer.byte_lengths
    if request.instructions:
        notes: list[str] = []
        with world.fail_together(patient=True):
            sources, _ = find_sources(request.instructions, "--instructions")
            chatting = with_template(tokenizer, system=request.system)
            records = read_instructions(sources, request, chatting, window, notes)
        size = batch_size or max(2048 // max(map(len, records)), 1)
        return evaluate_answers(model, records, precision, world, size, 0, True, lengths), notes
    with world.fail_together(patient=True):
        corpus = open_corpus(request, tokenizer)
    if len(corpus.tokens) < 2:
        raise UserError(f"{corpus.label} is too short: found 1 token, and scoring needs 2.")
    where = precision, world, batch_size or max(2048 // window, 1)
    score = evaluate(model, corpus.tokens, window, *where, show_bar=True, byte_lengths=lengths)
    return score, corpus.notes
