"""State dicts with no config beside them: the book's, nanoGPT's and transformers' GPT-2."""

import re
from dataclasses import replace
from typing import Any

import torch

from ..config import PRESETS, ModelConfig
from ..model import State
from ..support.errors import UserError
from .hf_names import flip_blocks, from_hf, join_qkv, split_qkv

GPT2_HEADS = {PRESETS[p].emb_dim: PRESETS[p].n_heads for p in ("124m", "355m", "774m", "1558m")}
PROJECTIONS = ("W_query", "W_key", "W_value")  # their order in our merged qkv


def from_state_dict(contents: Any, label: str, n_heads: int | None) -> tuple[ModelConfig, State]:
    state = find_state(contents, label)
    if state.keys().isdisjoint(("transformer.wte.weight", "wte.weight")):
        return from_book(state, label, n_heads)
    weights, nanogpt = from_hf(state), contents.get("model_args")
    weights.setdefault("out_head.weight", weights["tok_emb.weight"])
    qkv = weights.get("trf_blocks.0.att.qkv.weight", torch.empty(0, 0))
    if len(qkv) < qkv.shape[-1]:  # (d_in, d_out), as transformers has it
        flip_blocks(weights)
    if "final_norm.bias" not in weights:  # nanoGPT's bias=False. Zeros compute the same.
        for name in [name for name in weights if name.startswith(("trf_blocks", "final_norm"))]:
            weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weights[name])))
    n_heads = nanogpt.get("n_head", n_heads) if isinstance(nanogpt, dict) else n_heads
    cfg, weights = from_book(weights, label, n_heads)
    return replace(cfg, exact_gelu=nanogpt is not None), weights


def find_state(contents: Any, label: str) -> State:
    """The tensors of a loaded file, without the prefixes that compile and DDP add."""
    for key in ("model_state_dict", "state_dict", "model"):  # as in model_and_optimizer.pth
        if isinstance(contents, dict) and isinstance(contents.get(key), dict):
            contents = contents[key]
    items = contents.items() if isinstance(contents, dict) else ()
    state = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)).replace("._orig_mod.", "."): tensor
        for name, tensor in items
        if isinstance(tensor, torch.Tensor)
    }
    if not state:
        raise UserError(f"{label} holds no model weights. Save model.state_dict() and give that.")
    if any("lora" in name.lower() for name in state):
        raise UserError(f"{label} holds LoRA layers. Merge them into the base weights first.")
    return state


def from_book(state: State, label: str, n_heads: int | None) -> tuple[ModelConfig, State]:
    """Takes chapter 4's layout, or that of the book's speed scripts."""
    weights = {}
    for name, tensor in state.items():
        name = re.sub(r"\.shift$", ".bias", re.sub(r"\.scale$", ".weight", name))
        if not name.endswith(".mask"):
            weights[name.replace(".att.proj.", ".att.out_proj.")] = tensor
    join_qkv(weights, PROJECTIONS)
    tables = ("tok_emb.weight", "pos_emb.weight", "out_head.weight")
    if missing := [name for name in tables if name not in weights or weights[name].ndim != 2]:
        raise UserError(
            f"{label} is another architecture: it has no {missing[0]}, and has keys such as "
            f"{list(state)[:3]}. Only the book's GPTModel and GPT-2 load."
        )
    embedding, positions, head = (weights[name] for name in tables)
    if len(head) != len(embedding):
        raise UserError(
            f"{label} is a classifier: its out_head has {len(head)} outputs, not one for each "
            "token. Give the language model that it was fine-tuned from."
        )
    width = embedding.shape[1]
    if not (n_heads := n_heads or GPT2_HEADS.get(width)):
        raise UserError(f"{label} does not record its number of attention heads. Give --n-heads.")
    if width % n_heads:
        raise UserError(f"--n-heads {n_heads} does not divide the width of {label}, {width}.")
    cfg = ModelConfig(
        vocab_size=len(embedding),
        context_length=len(positions),
        emb_dim=width,
        n_heads=n_heads,
        n_layers=len({name.split(".")[1] for name in weights if name.startswith("trf_blocks.")}),
        qkv_bias="trf_blocks.0.att.qkv.bias" in weights,
        tie_head=head.data_ptr() == embedding.data_ptr(),
    )
    return cfg, weights


def to_book(cfg: ModelConfig, weights: State) -> State:
    """What chapter 4's GPTModel loads with strict=True."""
    state = split_qkv(cfg, weights, PROJECTIONS)
    for name in [name for name in state if "norm" in name]:
        state[name.replace(".weight", ".scale").replace(".bias", ".shift")] = state.pop(name)
    mask = torch.ones(cfg.context_length, cfg.context_length).triu(1)
    return state | {f"trf_blocks.{layer}.att.mask": mask for layer in range(cfg.n_layers)}


def book_config(cfg: ModelConfig) -> dict[str, Any]:
    names = "vocab_size context_length emb_dim n_heads n_layers drop_rate qkv_bias"
    return {name: getattr(cfg, name) for name in names.split()}
