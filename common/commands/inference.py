"""Put a stored model on a device, ready to sample from or to score with."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..distributed import World
from ..flags.arguments import model_options
from ..formats.weights import as_trained, load_pretrained
from ..kernels.apply import INFERENCE, apply_speedups
from ..kernels.choose import tune_for_sampling
from ..measure.evaluate import Score, evaluate
from ..measure.tasks import load_task, score_task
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


@dataclass(frozen=True)
class LoadedModel:
    module: GPTModel = field(repr=False)  # in evaluation mode
    tokenizer: Tokenizer = field(repr=False)
    precision: Precision = field(repr=False)
    device: torch.device
    source: str = "The model"  # from where it was loaded


def load_model(name: str, args: Namespace, device: torch.device) -> LoadedModel:
    """`args` has the flags of add_model_options, and --precision."""
    precision = inference_precision(device, args.precision)
    module, tokenizer = open_model(name, precision, device, *model_options(args))
    return LoadedModel(module, tokenizer, precision, device, name)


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
    return model.to(device).eval(), stored.tokenizer


def scoring_window(model: GPTModel, context_length: int | None) -> int:
    usual = min(model.cfg.context_length, LONGEST_DEFAULT_WINDOW)
    return check_context(context_length or usual, model.cfg)


def score(model: LoadedModel, args: Namespace, world: World, notes: list[str]) -> Score | dict:
    """Of --task, --instructions or --data, as a whole. How that was read is added to `notes`."""
    module, tokenizer, request = model.module, model.tokenizer, DataRequest.from_flags(args)
    window, where = scoring_window(module, args.context_length), (model.precision, world)
    if args.task:
        task = load_task(args.task, args.data and args.data[0], tokenizer)
        return score_task(module, task, window, *where, show_bar=True)
    how: dict = {"show_bar": True, "byte_lengths": tokenizer.byte_lengths}
    if request.instructions:
        with world.fail_together(patient=True):
            sources, _ = find_sources(request.instructions, "--instructions")
            chatting = with_template(tokenizer, system=request.system)
            records = read_instructions(sources, request, chatting, window, notes)
        size = args.batch_size or max(2048 // max(map(len, records)), 1)
        return evaluate(module, records, window, *where, size, **how)
    with world.fail_together(patient=True):
        corpus = open_corpus(request, tokenizer)
    if len(corpus.tokens) < 2:
        raise UserError(f"{corpus.label} is too short: found 1 token, and scoring needs 2.")
    notes += corpus.notes
    size = args.batch_size or max(2048 // window, 1)
    return evaluate(module, corpus.tokens, window, *where, size, **how)
