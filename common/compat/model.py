"""In 0.1, a model was built with its speed-ups."""

from dataclasses import replace
from typing import Any

import torch

from ..building.architectures import initial_model, model_with, unfilled_model
from ..config import ModelConfig, RunConfig, Speedups
from ..faster import VOCAB_MULTIPLE
from ..kernels.apply import INFERENCE, apply_speedups
from ..model import GPTModel, State
from ..precision import Precision


def speed_up(model: Any, speedups: Speedups, precision: Precision | None = None) -> Any:
    apply_speedups(model, speedups, precision)
    model.speedups = speedups
    return model


def build_model(cfg: RunConfig, precision: Precision, weights: State | None = None) -> GPTModel:
    return speed_up(initial_model(cfg, weights), cfg.speedups, precision)


def model_from_weights(
    cfg: ModelConfig,
    weights: State,
    speedups: Speedups = INFERENCE,
    precision: Precision | None = None,
) -> GPTModel:
    wanted = expected_shapes(cfg)  # it passed over the others, and took padded tables too
    weights = {name: weights[name][: shape[0]] for name, shape in wanted.items()}
    return speed_up(model_with(cfg, weights), speedups, precision)


def expected_shapes(cfg: ModelConfig) -> dict[str, torch.Size]:
    return {k: v.shape for k, v in unfilled_model(replace(cfg, tie_head=False)).weights().items()}
