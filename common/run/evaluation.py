"""Score a run's model on the validation text, and on its task."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from ..building.architectures import model_with
from ..kernels.apply import INFERENCE, apply_speedups
from ..measure.evaluate import evaluate
from ..measure.tasks import describe_task, score_task
from ..model import GPTModel, without_padding
from ..planning.values import Plan
from ..support.errors import UserError
from ..support.shards import is_sharded, whole
from ..text.dataset import IN_MEMORY_TOKENS


def uncompiled(plan: Plan) -> AbstractContextManager:
    """For all passes but training's. Each other shape or mode would be compiled anew."""
    return torch.compiler.set_stance("force_eager") if plan.cfg.speedups.compile else nullcontext()


def whole_model(plan: Plan, model: GPTModel) -> GPTModel:
    """Under 03, a passing copy with all the weights: then no rank waits for another's layer."""
    if not is_sharded(model):
        return model
    weights = {name: whole(tensor).cpu() for name, tensor in model.state_dict().items()}
    weights, edit = without_padding(weights, plan.cfg.model.vocab_size), plan.edit
    with torch.random.fork_rng(devices=[]):
        edit = edit and replace(edit, before_weights=True)
        model = model_with(plan.cfg.model, weights, edit, plan.cfg.seed)
    apply_speedups(model, INFERENCE, plan.precision)
    return model.requires_grad_(False).to(plan.world.device)  # autocast then keeps no copies


def score_model(plan: Plan, model: GPTModel, between_batches: Callable) -> tuple[dict, str]:
    """The scores for the log, and the same in words."""
    cfg, validation, where = plan.cfg, plan.data.validation, (plan.precision, plan.world)
    how = *where, cfg.micro_batch_size, cfg.eval_tokens, False
    more = plan.tokenizer.byte_lengths, between_batches
    score = evaluate(model, validation, cfg.context_length, *how, *more)
    in_all, kind = len(validation) - 1, "tokens"
    if cfg.instructions:
        in_all, kind = sum(int(record.learnt.sum()) for record in validation), "tokens of answers"
    scores = {"val_loss": score.loss, "bits_per_byte": score.bits_per_byte}
    text = f"validation loss {score.loss:.4f} ({score.bits_per_byte:.3f} bits a byte) on "
    text += f"{score.tokens:,}{f' of {in_all:,}' if score.tokens < in_all else ''} {kind}"
    if plan.task:
        task = score_task(model, plan.task, cfg.context_length, *where, False, between_batches)
        scores |= {f"{cfg.task}_{k}": v for k, v in task.items() if math.isfinite(v)}
        text += f". {describe_task(str(cfg.task), task)}"
    return scores, text


def score_halves(plan: Plan, model: GPTModel) -> list[float]:
    """Bits a byte on the first half of the validation text, and on the second."""
    cfg, text, lengths = plan.cfg, plan.data.validation, plan.tokenizer.byte_lengths
    if len(text) < (2 if cfg.instructions else 4):
        raise UserError("The validation text is too short to halve. Give more, with --val-data.")
    how = plan.precision, plan.world, cfg.micro_batch_size, cfg.eval_tokens, False, lengths
    middle = len(text) // 2
    if not cfg.instructions and len(text) <= IN_MEMORY_TOKENS:
        # By bytes, so that every tokenizer cuts at the same place.
        ends = np.cumsum(lengths[np.asarray(text)])
        middle = int(np.clip(np.searchsorted(ends, ends[-1] / 2), 1, len(text) - 2))
    overlap = 0 if cfg.instructions else 1  # a text's first token is not scored
    parts = text[: middle + overlap], text[middle:]
    return [evaluate(model, part, cfg.context_length, *how).bits_per_byte for part in parts]
