"""From a config, and perhaps weights and an edit, to a plain model on the CPU."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..config import RECIPES, ModelConfig, RunConfig
from ..copying import wire_induction_heads
from ..edits.record import FUNCTION, Edits, compare_edits, find_edits
from ..lora import add_adapters, is_adapter
from ..model import STOCK_WEIGHT, GPTModel, State, init_like_gpt2
from ..qwen3 import Qwen3Model, init_as_identity
from ..support.errors import UserError, explained
from .edit_file import Edit, load_edit

ARCHITECTURES = {"gpt2": GPTModel, "qwen3": Qwen3Model, "qwen2": Qwen3Model, "llama": Qwen3Model}


def initial_model(
    cfg: RunConfig, weights: State | None = None, edit: Edit | None = None
) -> GPTModel:
    """A run's model. It is made on the CPU, so that a seed gives the same weights on any device."""
    torch.manual_seed(cfg.seed)
    if weights is not None:
        return model_with(cfg.model, weights, edit, cfg.seed)
    model = ARCHITECTURES[cfg.model.arch](cfg.model)
    if RECIPES[cfg.recipe].gpt2_init:
        (init_like_gpt2 if cfg.model.arch == "gpt2" else init_as_identity)(model)
    if cfg.teach_copying:
        fault, kinds = "The copying heads do not fit this model", (AttributeError, RuntimeError)
        with explained(fault, "If you have edited its attention, add --no-teach-copying.", *kinds):
            wire_induction_heads(model)
    if edit:
        edit.apply(model, cfg.seed)
    _freeze_and_adapt(model, cfg.seed)
    return model


def model_with(
    cfg: ModelConfig, weights: State, edit: Edit | None = None, seed: int = 0
) -> GPTModel:
    """Parameters that an edit has added, and that `weights` lacks, keep their initial values."""
    edit_first = edit if edit and edit.before_weights else None
    edited = edit_first or edits_in(meta_model(cfg)).code
    model = ARCHITECTURES[cfg.arch](cfg) if edited else unfilled_model(cfg)
    if edit_first:
        edit_first.apply(model, seed)
    if has_adapters := any(map(is_adapter, weights)):
        _freeze_and_adapt(model, seed)
    check_weights(model, weights, "The checkpoint")
    if edited:
        model.load_state_dict(weights, strict=False)  # copying keeps whatever the edit has tied
    else:
        # The model takes the tensors over, so that a large one is never in memory twice.
        model.load_state_dict(weights, assign=True)
        if cfg.tie_head:
            model.out_head.weight = model.tok_emb.weight
    if edit and not edit_first:
        edit.apply(model, seed)
    if not has_adapters:
        _freeze_and_adapt(model, seed)
    return model


def _freeze_and_adapt(model: GPTModel, seed: int) -> None:
    """Under --lora. A parameter that an edit has added or unfrozen still learns."""
    if model.cfg.lora_rank:
        for name, parameter in model.named_parameters():
            if STOCK_WEIGHT.fullmatch(name) or name in vars(model).get("_own_weights", ()):
                parameter.requires_grad_(name in vars(model).get("_thawed", ()))
        torch.manual_seed(seed + 2)
        add_adapters(model.trf_blocks, model.cfg.lora_rank)


def unfilled_model(cfg: ModelConfig) -> GPTModel:
    """Its buffers are real. Its parameters are untouched memory, which costs nothing."""
    with _NoInitialisation():
        return ARCHITECTURES[cfg.arch](cfg)


def meta_model(cfg: ModelConfig) -> GPTModel:
    """A model whose tensors have shapes and no values, to count or to compare with."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                model = unfilled_model(cfg)
        except (RuntimeError, NotImplementedError):  # an edited constructor may need values
            model = unfilled_model(cfg)
        if cfg.lora_rank:
            add_adapters(model.trf_blocks, cfg.lora_rank)
    return model


def edit_for_weights(
    cfg: ModelConfig,
    weights: State,
    recorded: Edits | None,
    given: Path | Callable | None,
    label: str,
    strict: bool,
    allow_missing: bool,
) -> Edit | None:
    """Load --edit. A missing edit is refused here, or its layers' weights would get the blame."""
    edit = load_edit(given, recorded)
    if recorded:
        stock = meta_model(cfg)
        present = recorded.code | {FUNCTION: edit.fingerprint} if edit else edits_in(stock).code
        compare_edits(recorded.code, present, label, strict, allow_missing)
        if allow_missing and not edit:  # the layers that it added have no place in the model
            for name in weights.keys() - stock.state_dict().keys():
                del weights[name]
    return edit


def edits_in(model: GPTModel) -> Edits:
    return find_edits(model, meta_model(model.cfg))


def is_edited(model: GPTModel) -> bool:
    return bool(edits_in(model).of_the_model)


class _NoInitialisation(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        target = (kwargs or {}).get("tensor")
        if getattr(func, "__module__", "") == "torch.nn.init" and isinstance(target, nn.Parameter):
            return target
        return func(*args, **(kwargs or {}))


def check_weights(model: GPTModel, weights: State, label: str) -> None:
    expected = model.state_dict()
    faults = [f"it lacks {n}" for n in expected if n not in weights and STOCK_WEIGHT.fullmatch(n)]
    for name, tensor in weights.items():
        if (like := expected.get(name)) is None:
            faults.append(f"it has an unknown {name}")
        elif tensor.shape != like.shape or tensor.is_floating_point() != like.is_floating_point():
            faults.append(f"{name} is {tensor.dtype} {list(tensor.shape)}")
    if faults or not model.cfg.n_layers:
        raise UserError(
            f"{label} is incomplete or another architecture: "
            f"{'; '.join(faults[:3]) or 'it has no blocks'}. Only GPT-2, Llama, Qwen2 and Qwen3 "
            "load. If it was trained with an edit, give the same --edit, or put that edit back "
            "into the code."
        )


def shape_problem(emb_dim: int, n_heads: int, arch: str) -> str:
    """Why this width and head count cannot work, with the nearest that can. Or ""."""
    unit = 2 if arch == "qwen3" else 1  # RoPE turns the features in pairs
    if emb_dim % (unit * n_heads) == 0:
        return ""
    width = max(round(emb_dim / (unit * n_heads)), 1) * unit * n_heads
    counts = [n for n in range(1, emb_dim + 1) if emb_dim % (unit * n) == 0]
    heads = f" or --n-heads {min(counts, key=lambda n: abs(n - n_heads))}" if counts else ""
    even = " of even width, which RoPE needs" if unit == 2 else ""
    return (
        f"A width of {emb_dim} does not divide into {n_heads} heads{even}. "
        f"The nearest that works is --emb-dim {width}{heads}."
    )
