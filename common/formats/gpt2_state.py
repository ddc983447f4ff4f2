"""State dicts under GPT-2's names, with no config beside them: nanoGPT's, and transformers'."""

from dataclasses import replace
from typing import Any

import torch

from ..config import ModelConfig
from ..model import State
from .book_format import from_book
from .hf_format import flip_blocks, from_gpt2


def has_gpt2_names(state: State) -> bool:
    return "transformer.wte.weight" in state or "wte.weight" in state


def from_gpt2_state(
    contents: Any, state: State, label: str, n_heads: int | None
) -> tuple[ModelConfig, State]:
    weights = from_gpt2(state)
    weights.setdefault("out_head.weight", weights["tok_emb.weight"])
    qkv = weights.get("trf_blocks.0.att.qkv.weight", torch.empty(0, 0))
    if len(qkv) < qkv.shape[-1]:  # (d_in, d_out), as transformers has it
        weights = flip_blocks(weights)
    nanogpt = contents.get("model_args")
    if isinstance(nanogpt, dict):
        n_heads = nanogpt.get("n_head", n_heads)
    if "final_norm.bias" not in weights:  # nanoGPT's bias=False. Zeros compute the same.
        for name in [name for name in weights if name.startswith(("trf_blocks", "final_norm"))]:
            weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weights[name])))
    cfg, weights = from_book(weights, label, n_heads)
    return replace(cfg, exact_gelu=nanogpt is not None), weights
