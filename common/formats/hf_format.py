"""Hugging Face's folders, to ours and back, without transformers."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..building.architectures import shape_problem
from ..config import ModelConfig
from ..model import State
from ..support.errors import UserError
from ..text.download import Fetch
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_json import library_tokenizer, normalizers_of, splitting_of
from .hf_llama import FAMILIES, llama_config, read_llama_config, whole_numbers
from .hf_names import from_llama, rename, to_llama
from .torch_file import load_tensor_file

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "tokenizer.model"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja"),
)
NAMES = {  # GPT-2's: ours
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
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
# transformers may leave out a value that equals its default.
GPT2_SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}


def read_hf(fetch: Fetch, label: str) -> tuple[ModelConfig, State]:
    cfg = _read_config(fetch, label)  # first, so that nothing large is fetched in vain
    if cfg.arch == "gpt2":
        weights = flip_blocks(from_gpt2(_read_tensors(fetch, label)))
    else:
        weights = from_llama(_read_tensors(fetch, label))
    if cfg.tie_head:  # a file may keep either name of the shared matrix
        shared = weights.get("tok_emb.weight", weights.get("out_head.weight"))
        if shared is not None:
            weights["tok_emb.weight"] = weights["out_head.weight"] = shared
    return cfg, weights


def from_gpt2(tensors: State) -> State:
    masks = (".attn.bias", ".attn.masked_bias")
    kept = {k.removeprefix("transformer."): v for k, v in tensors.items() if not k.endswith(masks)}
    return rename(kept, NAMES, "h", "trf_blocks")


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


def to_hf(cfg: ModelConfig, weights: State) -> State:
    if cfg.arch != "gpt2":
        return to_llama(cfg, weights)
    names = {ours: name for name, ours in NAMES.items()}
    tensors = rename(flip_blocks(dict(weights)), names, "trf_blocks", "h")
    return {k if "lm_head" in k else f"transformer.{k}": v for k, v in tensors.items()}


def write_hf(folder: Path, cfg: ModelConfig, weights: State, tokenizer: Tokenizer) -> None:
    weights = {k: v for k, v in weights.items() if not (cfg.tie_head and k == "out_head.weight")}
    if cfg.arch == "gpt2":
        config, weights = _gpt2_config(cfg), with_qkv_biases(cfg, weights)
    else:
        config = llama_config(cfg)
    roles = {f"{role}_token_id": tokenizer.role_id(role) for role in ("bos", "eos")}
    write_json(folder / "config.json", config | roles)
    write_tokenizer(folder, tokenizer, cfg.context_length)
    write_tensors(folder / "model.safetensors", to_hf(cfg, weights))


def write_tensors(path: Path, tensors: State) -> None:
    owners = {tensor.data_ptr(): name for name, tensor in tensors.items()}  # an edit may tie some
    tensors = {k: v if owners[v.data_ptr()] == k else v.clone() for k, v in tensors.items()}
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Could not write the weights ({error}). Free some space.") from None
    shutil.copymode(path.with_name("tokenizer.json"), path)  # it is made private


def write_tokenizer(folder: Path, tokenizer: Tokenizer, context_length: int) -> None:
    definition, end = tokenizer.definition, tokenizer.spellings[tokenizer.end_of_text]
    library = library_tokenizer(definition)  # it writes every key that other readers expect
    (folder / "tokenizer.json").write_bytes(library.to_str().encode())
    config = {"eos_token": end} | tokenizer.config | {"model_max_length": context_length}
    config["added_tokens_decoder"] = {
        token["id"]: {key: value for key, value in token.items() if key != "id"}
        for token in definition.get("added_tokens", [])
    }
    # GPT2Tokenizer would put GPT-2's own rules in the place of those in tokenizer.json.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config.pop("auto_map", None)  # it names Python files that we do not copy
    is_like_gpt2 = splitting_of(definition) == "gpt-2" and not normalizers_of(definition)
    if is_like_gpt2 and not library.encode("").ids:  # nor does it put tokens around a text
        config = {"bos_token": end, "unk_token": end} | config
        config["tokenizer_class"] = "GPT2Tokenizer"
        write_json(folder / "vocab.json", definition["model"]["vocab"])
        merges = "\n".join(["#version: 0.2", *tokenizer.merges, ""])
        (folder / "merges.txt").write_bytes(merges.encode())
    if isinstance(template := config.get("chat_template"), str):
        (folder / "chat_template.jinja").write_bytes(template.encode())
    write_json(folder / "tokenizer_config.json", config)
    generation: dict = {f"{role}_token_id": tokenizer.role_id(role) for role in ("bos", "eos")}
    generation |= {"max_length": context_length} | tokenizer.generation
    listed = np.ravel(generation["eos_token_id"]).tolist()
    if others := sorted(tokenizer.end_tokens - set(listed)):  # so it stops wherever we do
        generation["eos_token_id"] = listed + others
    write_json(folder / "generation_config.json", generation)


def write_json(path: Path, document: dict) -> None:
    path.write_text(json.dumps(document, indent=1), encoding="ascii")


def _gpt2_config(cfg: ModelConfig) -> dict:
    sizes = cfg.vocab_size, cfg.context_length, cfg.emb_dim, cfg.n_heads, cfg.n_layers
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **dict(zip(GPT2_SIZES, sizes, strict=True)),
        "n_ctx": cfg.context_length,  # llama.cpp's converter reads this older name
        "tie_word_embeddings": cfg.tie_head,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), cfg.drop_rate),
        **{name: values[0] for name, values in SUPPORTED_SETTINGS.items()},
        **({"activation_function": "gelu"} if cfg.exact_gelu else {}),
    }


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None


def _read_config(fetch: Fetch, label: str) -> ModelConfig:
    path = fetch("config.json")
    if path is None:
        raise UserError(
            f"{label} has neither a checkpoint.pt nor a config.json. "
            "Give a run folder that has saved, a Hugging Face folder, or a .pth file itself."
        )
    config = read_json(path)
    kind = config.get("model_type")
    if kind not in ("gpt2", *FAMILIES):
        raise UserError(
            f"{label} is another architecture ({kind}). Only GPT-2, Llama, Qwen2 and Qwen3 load."
        )
    if any("Classification" in name for name in config.get("architectures") or ()):
        raise UserError(f"{label} is a classifier. Give the language model that it came from.")
    if kind != "gpt2":
        return read_llama_config(config, label)
    cfg = _read_gpt2_config(config, label)
    if problem := shape_problem(cfg.emb_dim, cfg.n_heads, cfg.arch):
        raise UserError(
            f"The config of {label} cannot be right. {problem.partition('. ')[0]}. "
            "Download or copy it again."
        )
    return cfg


def _read_gpt2_config(config: dict, label: str) -> ModelConfig:
    for name, supported in SUPPORTED_SETTINGS.items():
        if config.get(name, supported[0]) not in supported:
            raise UserError(
                f"{label} is a variant of GPT-2's architecture, with {name}={config[name]}. "
                f"Only {supported[0]} is supported."
            )
    vocab, context, width, heads, depth = whole_numbers(config, GPT2_SIZES, label)
    return ModelConfig(
        *(vocab, context, width, heads, depth),
        drop_rate=config.get("resid_pdrop", 0.1),
        qkv_bias=True,
        tie_head=config.get("tie_word_embeddings", True),
        exact_gelu=config.get("activation_function") == "gelu",
    )


def _read_tensors(fetch: Fetch, label: str) -> State:
    for name in WEIGHT_FILES:
        if whole := fetch(name):
            return load_tensor_file(whole)
        if index := fetch(f"{name}.index.json"):
            tensors: State = {}
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                path = fetch(Path(shard).name)
                if path is None:
                    raise UserError(f"{label} lacks {shard}. Download or copy it again.")
                tensors |= load_tensor_file(path)
            return tensors
    raise UserError(f"{label} has no model.safetensors. Download or copy it again.")
