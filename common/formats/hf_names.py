"""Hugging Face's names and layouts for the weights, to ours and back."""

import re
from collections.abc import Sequence

import torch

from ..config import ModelConfig
from ..model import State

GPT2_NAMES = {  # theirs: ours
    "wte": "tok_emb",
    "wpe": "pos_emb",
    "ln_f": "final_norm",
    "lm_head": "out_head",
    "ln_1": "norm1",
    "ln_2": "norm2",
    "attn.c_attn": "att.qkv",
    "attn.c_proj": "att.out_proj",
    "mlp.c_fc": "ff.layers.0",
    "mlp.c_proj": "ff.layers.2",
}
LLAMA_NAMES = {  # Qwen2 and Qwen3 have the same
    "embed_tokens": "tok_emb",
    "norm": "final_norm",
    "lm_head": "out_head",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    "self_attn.o_proj": "att.out_proj",
    **{f"self_attn.{part}_proj": f"att.{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"att.{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ff.{part}" for part in ("gate", "up", "down")},
}


def from_hf(tensors: State) -> State:
    """Under our names, less any masks and angles. It empties `tensors`, to keep no second copy."""
    weights = {}
    for name in list(tensors):
        tensor, bare = tensors.pop(name), re.sub(r"^(transformer|model)\.", "", name)
        if not re.search(r"\.attn\.(masked_)?bias$|rotary_emb", name):
            weights[_renamed(bare, GPT2_NAMES | LLAMA_NAMES, "trf_blocks")] = tensor
    return weights


def to_hf(cfg: ModelConfig, weights: State) -> State:
    laid_out = flip_blocks(dict(weights)) if cfg.arch == "gpt2" else split_qkv(cfg, weights)
    return {hf_name(cfg, name): tensor for name, tensor in laid_out.items()}


def hf_name(cfg: ModelConfig, name: str) -> str:
    is_gpt2 = cfg.arch == "gpt2"
    names = {ours: theirs for theirs, ours in (GPT2_NAMES if is_gpt2 else LLAMA_NAMES).items()}
    body = "" if name.startswith("out_head") else "transformer." if is_gpt2 else "model."
    return body + _renamed(name, names, "h" if is_gpt2 else "layers")


def _renamed(name: str, names: dict[str, str], blocks: str) -> str:
    """By a table of the layers' names. What the table lacks keeps its name."""
    parts = re.fullmatch(r"(?:\w+\.(\d+)\.)?(.+)\.(\w+)", name)  # the block, layer and tensor
    if not parts or parts[2] not in names:
        return name
    block = f"{blocks}.{parts[1]}." if parts[1] else ""
    return f"{block}{names[parts[2]]}.{parts[3]}"


def flip_blocks(weights: State) -> State:
    """GPT-2's blocks store (d_in, d_out), where nn.Linear has (d_out, d_in)."""
    for name in weights:  # one at a time, and in place, so that no weight is in memory twice
        if name.startswith("trf_blocks.") and name.endswith("weight") and weights[name].ndim == 2:
            weights[name] = weights[name].T.contiguous()
    return weights


def with_qkv_biases(cfg: ModelConfig, weights: State) -> State:
    """GPT-2 always has them, and zeros change nothing."""
    names = (f"trf_blocks.{layer}.att.qkv.bias" for layer in range(cfg.n_layers))
    return {name: torch.zeros(3 * cfg.emb_dim) for name in names} | weights


def qkv_rows(cfg: ModelConfig) -> list[int]:
    return [heads * cfg.head_size for heads in (cfg.n_heads, cfg.kv_heads, cfg.kv_heads)]


def split_qkv(cfg: ModelConfig, weights: State, layers: Sequence[str] = "qkv") -> State:
    """Three layers in the place of our one. Of an adapter, each gets its rows of B and all of A."""
    split: State = {}
    for name, tensor in weights.items():
        if ".qkv." not in name:
            split[name] = tensor
            continue
        parts = [tensor] * 3 if name.endswith("lora_a") else tensor.split(qkv_rows(cfg))
        for layer, part in zip(layers, parts, strict=True):
            split[name.replace("qkv", layer)] = part.clone()
    return split


def join_qkv(weights: State, layers: Sequence[str] = "qkv") -> State:
    """In place. Layers that do not fit together stay apart, and `check_weights` names them."""
    query = f".{layers[0]}."
    for name in [name for name in weights if query in name]:
        parts = [name.replace(query, f".{layer}.") for layer in layers]
        if all(p in weights and weights[p].shape[1:] == weights[name].shape[1:] for p in parts):
            weights[name.replace(query, ".qkv.")] = torch.cat([weights.pop(p) for p in parts])
    return weights
