"""Hugging Face's names for Qwen3, to ours and back. Only the sizes that qwen3.py can build load."""

import re

import torch

from ..config import ModelConfig
from ..model import State
from ..qwen3 import NORM_EPS, ROPE_BASE, WIDENING
from ..support.errors import UserError

NAMES = {  # ours: theirs
    "tok_emb": "model.embed_tokens",
    "final_norm": "model.norm",
    "out_head": "lm_head",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "att.q": "self_attn.q_proj",
    "att.k": "self_attn.k_proj",
    "att.v": "self_attn.v_proj",
    "att.q_norm": "self_attn.q_norm",
    "att.k_norm": "self_attn.k_norm",
    "att.out_proj": "self_attn.o_proj",
    "ff.gate": "mlp.gate_proj",
    "ff.up": "mlp.up_proj",
    "ff.down": "mlp.down_proj",
}


def split_qkv(weights: State) -> State:
    split = {}
    for name, tensor in weights.items():
        if ".qkv." in name:
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                split[name.replace("qkv", letter)] = part.clone()
        else:
            split[name] = tensor
    return split


def rename(weights: State, names: dict[str, str], old_blocks: str, new_blocks: str) -> State:
    """By a table of the layers' names. What the table lacks keeps its name."""
    renamed = {}
    for name, tensor in weights.items():
        parts = re.fullmatch(rf"(?:{re.escape(old_blocks)}\.(\d+)\.)?(.+)\.(weight|bias)", name)
        if parts and parts[2] in names:
            block = f"{new_blocks}.{parts[1]}." if parts[1] else ""
            name = f"{block}{names[parts[2]]}.{parts[3]}"
        renamed[name] = tensor
    return renamed


def to_qwen3(weights: State) -> State:
    return rename(split_qkv(weights), NAMES, "trf_blocks", "model.layers")


def from_qwen3(tensors: State) -> State:
    weights = rename(tensors, {v: k for k, v in NAMES.items()}, "model.layers", "trf_blocks")
    for name in [name for name in weights if name.endswith(".att.q.weight")]:
        parts = [name.replace(".q.", f".{letter}.") for letter in "qkv"]
        if all(part in weights and weights[part].shape == weights[name].shape for part in parts):
            weights[name.replace(".q.", ".qkv.")] = torch.cat([weights.pop(p) for p in parts])
    return weights


def qwen3_config(cfg: ModelConfig) -> dict:
    return {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": cfg.vocab_size,
        "max_position_embeddings": cfg.context_length,
        "hidden_size": cfg.emb_dim,
        "num_hidden_layers": cfg.n_layers,
        "num_attention_heads": cfg.n_heads,
        "num_key_value_heads": cfg.n_heads,
        "head_dim": cfg.emb_dim // cfg.n_heads,
        "intermediate_size": WIDENING * cfg.emb_dim,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPS,
        "rope_theta": ROPE_BASE,
        "rope_type": "default",
        "attention_bias": False,
        "use_sliding_window": False,
        "tie_word_embeddings": cfg.tie_head,
    }


def read_qwen3_config(config: dict, label: str) -> ModelConfig:
    config = config | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    keys = "vocab_size max_position_embeddings hidden_size num_attention_heads num_hidden_layers"
    vocab, context, width, heads, depth = whole_numbers(config, dict.fromkeys(keys.split()), label)
    tied = bool(config.get("tie_word_embeddings"))
    cfg = ModelConfig(vocab, context, width, heads, depth, tie_head=tied, arch="qwen3")
    for name, ours in qwen3_config(cfg).items():
        if name != "architectures" and config.get(name, ours) != ours:
            raise UserError(
                f"{label} is a variant of Qwen3's architecture, with {name}={config[name]}. "
                f"At its width, only {ours} is supported."
            )
    return cfg


def whole_numbers(config: dict, defaults: dict, label: str) -> list[int]:
    values = [config.get(name, default) for name, default in defaults.items()]
    for name, value in zip(defaults, values, strict=True):
        if type(value) is not int or value < 1:
            raise UserError(
                f"The config of {label} has {name}={value!r}, where a whole number belongs. "
                "Download or copy it again."
            )
    return values
