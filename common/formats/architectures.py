"""From a config, and perhaps weights, to a plain model on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..config import RECIPES, ModelConfig, RunConfig
from ..model import GPTModel, State, init_like_gpt2
from ..qwen3 import Qwen3Model, init_as_identity
from ..support.errors import UserError

ARCHITECTURES = {"gpt2": GPTModel, "qwen3": Qwen3Model}


def initial_model(cfg: RunConfig, weights: State | None = None) -> GPTModel:
    """A run's model. It is made on the CPU, so that a seed gives the same weights on any device."""
    torch.manual_seed(cfg.seed)
    if weights is not None:
        return model_with(cfg.model, weights)
    model = ARCHITECTURES[cfg.model.arch](cfg.model)
    if RECIPES[cfg.recipe].gpt2_init:
        (init_as_identity if cfg.model.arch == "qwen3" else init_like_gpt2)(model)
    return model


def model_with(cfg: ModelConfig, weights: State) -> GPTModel:
    """The model takes the tensors over, so that a large one is never in memory twice."""
    model = unfilled_model(cfg)
    check_weights(model, weights, "The checkpoint")
    model.load_state_dict(weights, assign=True)
    if cfg.tie_head:
        model.out_head.weight = model.tok_emb.weight
    return model


def unfilled_model(cfg: ModelConfig) -> GPTModel:
    """Its buffers are real. Its parameters are untouched memory, which costs nothing."""
    with _NoInitialisation():
        return ARCHITECTURES[cfg.arch](cfg)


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
    faults = [f"it lacks {name}" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            faults.append(f"it has an unknown {name}")
        elif (tensor.shape, tensor.is_floating_point()) != (
            expected[name].shape,
            expected[name].is_floating_point(),
        ):
            faults.append(f"{name} is {tensor.dtype} {list(tensor.shape)}")
    if faults or not model.cfg.n_layers:
        raise UserError(
            f"{label} is incomplete or another architecture: "
            f"{'; '.join(faults[:3]) or 'it has no blocks'}. Only GPT-2's and Qwen3's load. "
            "If you have edited the model, it must be as it was when these weights were saved."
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
