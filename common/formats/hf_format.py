"""Hugging Face's GPT-2 folders, to ours and back, without transformers."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..config import ModelConfig
from ..model import State
from ..support.errors import UserError, first_line
from ..text.download import Fetch
from ..text.tokenizer import END_OF_TEXT, Tokenizer
from .checkpoint import load_torch_file

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
NAMES = {  # theirs: ours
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
SUPPORTED_SETTINGS = {  # any other value would load, and silently compute something else
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def read_hf(fetch: Fetch, label: str) -> tuple[ModelConfig, State]:
    cfg = _read_config(fetch, label)  # first, so that nothing large is fetched in vain
    weights = {}
    for name, tensor in _read_tensors(fetch, label).items():
        name = name.removeprefix("transformer.")
        if name.endswith((".attn.bias", ".attn.masked_bias")):  # stored causal masks
            continue
        parts = re.fullmatch(r"(?:h\.(\d+)\.)?(.+)\.(weight|bias)", name)
        if parts and parts[2] in NAMES:
            block = f"trf_blocks.{parts[1]}." if parts[1] else ""
            name = f"{block}{NAMES[parts[2]]}.{parts[3]}"
        weights[name] = _flip(name, tensor)
    if cfg.tie_head:  # a file may keep either name of the shared matrix
        shared = weights.get("tok_emb.weight", weights.get("out_head.weight"))
        if shared is not None:
            weights["tok_emb.weight"] = weights["out_head.weight"] = shared
    return cfg, weights


def write_hf(folder: Path, cfg: ModelConfig, weights: State, tokenizer: Tokenizer) -> None:
    theirs = {ours: name for name, ours in NAMES.items()}
    tensors = {}
    for name, tensor in weights.items():
        module, kind = name.rsplit(".", 1)
        if module.startswith("trf_blocks."):
            _, layer, module = module.split(".", 2)
            tensors[f"transformer.h.{layer}.{theirs[module]}.{kind}"] = _flip(name, tensor)
        elif module != "out_head":
            tensors[f"transformer.{theirs[module]}.{kind}"] = tensor
        elif not cfg.tie_head:
            tensors["lm_head.weight"] = tensor
    for index in range(cfg.n_layers):  # GPT-2 always has this bias, and zeros change nothing
        tensors.setdefault(f"transformer.h.{index}.attn.c_attn.bias", torch.zeros(3 * cfg.emb_dim))
    special = {"bos_token_id": tokenizer.end_of_text, "eos_token_id": tokenizer.end_of_text}
    documents: dict[str, dict] = {
        "config.json": {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": cfg.vocab_size,
            "n_positions": cfg.context_length,
            "n_embd": cfg.emb_dim,
            "n_head": cfg.n_heads,
            "n_layer": cfg.n_layers,
            "tie_word_embeddings": cfg.tie_head,
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), cfg.drop_rate),
            **{name: values[0] for name, values in SUPPORTED_SETTINGS.items()},
            **special,
        },
        "generation_config.json": special,
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "model_max_length": cfg.context_length,
            **dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
        },
        "vocab.json": tokenizer.vocab,
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1), encoding="ascii")
    (folder / "merges.txt").write_bytes(
        "\n".join(["#version: 0.2", *tokenizer.merges, ""]).encode()
    )
    try:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Could not write the weights ({error}). Free some space.") from None


def load_tensor_file(path: Path) -> Any:
    if path.suffix != ".safetensors":
        return load_torch_file(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(
            f"{path} is damaged or truncated ({first_line(error)}). Download or copy it again."
        ) from None


def _flip(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """GPT-2's blocks store (d_in, d_out), where nn.Linear has (d_out, d_in)."""
    return tensor.T.contiguous() if name.startswith("trf_blocks.") and tensor.ndim == 2 else tensor


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None


def _read_config(fetch: Fetch, label: str) -> ModelConfig:
    path = fetch("config.json")
    if path is None:
        if fetch("adapter_config.json"):
            raise UserError(f"{label} is a LoRA adapter. Merge it into its base model first.")
        raise UserError(
            f"{label} has neither a checkpoint.pt nor a config.json. "
            "Give a run folder that has saved, a Hugging Face folder, or a .pth file itself."
        )
    config = _read_json(path)
    if config.get("model_type") != "gpt2":
        raise UserError(
            f"{label} is another architecture ({config.get('model_type')}). Only GPT-2 loads."
        )
    if any("Classification" in name for name in config.get("architectures") or ()):
        raise UserError(f"{label} is a classifier. Give the language model that it came from.")
    for name, supported in SUPPORTED_SETTINGS.items():
        if config.get(name, supported[0]) not in supported:
            raise UserError(
                f"{label} is a variant of GPT-2's architecture, with {name}={config[name]}. "
                f"Only {supported[0]} is supported."
            )
    return ModelConfig(  # transformers may leave out a value that equals its default
        vocab_size=config.get("vocab_size", 50257),
        context_length=config.get("n_positions", 1024),
        emb_dim=config.get("n_embd", 768),
        n_heads=config.get("n_head", 12),
        n_layers=config.get("n_layer", 12),
        drop_rate=config.get("resid_pdrop", 0.1),
        qkv_bias=True,
        tie_head=config.get("tie_word_embeddings", True),
    )


def _read_tensors(fetch: Fetch, label: str) -> State:
    for name in WEIGHT_FILES:
        if whole := fetch(name):
            return load_tensor_file(whole)
        if index := fetch(f"{name}.index.json"):
            tensors: State = {}
            for shard in sorted(set(_read_json(index).get("weight_map", {}).values())):
                path = fetch(Path(shard).name)
                if path is None:
                    raise UserError(f"{label} lacks {shard}. Download or copy it again.")
                tensors |= load_tensor_file(path)
            return tensors
    raise UserError(f"{label} has no model.safetensors. Download or copy it again.")
