"""Adapters as the folder that Hugging Face's PEFT library loads on top of a base model."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from ..building.architectures import meta_model
from ..building.token_rows import TABLES, Rows
from ..config import ModelConfig
from ..lora import is_adapter
from ..model import State
from ..support.errors import UserError
from ..text.hub import Fetch
from ..text.tokenizer import Tokenizer
from .hf_format import write_json, write_tensors, write_tokenizer
from .hf_names import from_hf, hf_name, qkv_rows, to_hf
from .torch_file import COPY_AGAIN, load_tensor_file

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json")
PREFIX, TOKEN_ROWS = "base_model.model.", ".token_adapter.trainable_tokens_delta"
SUPPORTED_SETTINGS = {  # each may also be unset
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base
} | dict.fromkeys(("use_dora", "alpha_pattern", "alora_invocation_tokens", "layer_replication"), ())


def write_peft(
    folder: Path, cfg: ModelConfig, weights: State, tokenizer: Tokenizer, base: str, rows: Rows
) -> None:
    """`rows` are those in which the model's tables differ from the base model's."""
    adapters = to_hf(cfg, {name: tensor for name, tensor in weights.items() if is_adapter(name)})
    tensors = {f"{PREFIX}{k[:-1]}{k[-1].upper()}.weight": v for k, v in adapters.items()}
    config: dict = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": cfg.lora_rank,
        "lora_alpha": cfg.lora_rank,  # PEFT scales B @ A by alpha / r
        "target_modules": sorted({name.split(".")[-2] for name in adapters}),
        "fan_in_fan_out": cfg.arch == "gpt2",  # its matrices are stored transposed
    }
    for table, layer in _table_layers(cfg).items():
        if tokens := list(rows.get(table, ())):
            config.setdefault("trainable_token_indices", {})[layer.split(".")[-1]] = tokens
            tensors[PREFIX + layer + TOKEN_ROWS] = weights[table][tokens]
    write_json(folder / "adapter_config.json", config)
    write_tokenizer(folder, tokenizer, cfg.context_length)
    write_tensors(folder / "adapter_model.safetensors", tensors)


def _table_layers(cfg: ModelConfig) -> dict[str, str]:
    own = TABLES[:1] if cfg.tie_head else TABLES
    return {table: hf_name(cfg, table).removesuffix(".weight") for table in own}


def base_of_adapter(config: dict, label: str) -> str:
    """Also refuses the settings with which we would compute something else than PEFT does."""
    for name, values in SUPPORTED_SETTINGS.items():
        if config.get(name) and config[name] not in values:
            raise _unsupported(label, f"{name}={config[name]}")
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise UserError(f"{label} names no base model. Set base_model_name_or_path in its config.")
    return base


def read_peft(fetch: Fetch, config: dict, cfg: ModelConfig, label: str) -> tuple[State, Rows]:
    """The adapters under our names, each of the least rank that holds it, and any tokens' rows."""
    if not (file := fetch(ADAPTER_FILES[0]) or fetch(ADAPTER_FILES[1])):
        raise UserError(f"{label} has no {ADAPTER_FILES[0]}. {COPY_AGAIN}")
    tensors = {k.removeprefix(PREFIX): v.float() for k, v in load_tensor_file(file).items()}
    rows: Rows = {}
    for table, layer in _table_layers(cfg).items():
        if layer + TOKEN_ROWS in tensors:
            tokens = config["trainable_token_indices"]
            tokens = tokens if isinstance(tokens, list) else tokens[layer.split(".")[-1]]
            rows[table] = dict(zip(tokens, tensors.pop(layer + TOKEN_ROWS).tolist(), strict=True))
    if cfg.tie_head and rows:
        rows[TABLES[1]] = rows[TABLES[0]]
    adapters: State = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".lora_")
        if part == "B.weight":
            rank = tensor.shape[1]
            tensor *= config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        if part not in ("A.weight", "B.weight") or layer == "lm_head":
            raise _unsupported(label, name)
        adapters[f"{layer}.lora_{part[0].lower()}"] = tensor
    return _joined_qkv(cfg, from_hf(adapters)), rows


def _joined_qkv(cfg: ModelConfig, adapters: State) -> State:
    """Three adapters become one, whose A holds each A that differs. So their ranks add up."""
    sizes = qkv_rows(cfg)
    for attention in (f"trf_blocks.{layer}.att" for layer in range(cfg.n_layers)):
        a, b = torch.zeros(0, cfg.emb_dim), torch.zeros(sum(sizes), 0)
        for place, part in enumerate("qkv"):
            if (own := adapters.pop(f"{attention}.{part}.lora_a", None)) is not None:
                if not torch.equal(own, a[-len(own) :]):
                    a, b = torch.cat([a, own]), torch.nn.functional.pad(b, (0, len(own)))
                b.split(sizes)[place][:, -len(own) :] = adapters.pop(f"{attention}.{part}.lora_b")
        if len(a):
            adapters |= {f"{attention}.qkv.lora_a": a, f"{attention}.qkv.lora_b": b}
    return adapters


def widen_adapters(cfg: ModelConfig, weights: State, rank: int, seed: int = 0) -> ModelConfig:
    """Give every layer an adapter of this rank, or of the highest that one has. What is added
    starts as a new adapter does, with zeros in B, so the model computes what it did."""
    rank = max([rank, *(len(a) for name, a in weights.items() if name.endswith("lora_a"))])
    cfg, random = replace(cfg, lora_rank=rank), torch.Generator().manual_seed(seed)
    for name, wanted in meta_model(cfg).state_dict().items():
        if is_adapter(name):
            whole, bound = torch.zeros(wanted.shape), wanted.shape[1] ** -0.5
            if name.endswith("lora_a"):
                whole.uniform_(-bound, bound, generator=random)
            if (own := weights.get(name)) is not None:
                rank_axis = 0 if name.endswith("lora_a") else 1
                whole.narrow(rank_axis, 0, own.shape[rank_axis]).copy_(own)
            weights[name] = whole
    return cfg


def _unsupported(label: str, what: str) -> UserError:
    return UserError(
        f"{label} is an adapter with {what}, which gptspeed does not implement. Merge it with "
        "PEFT's merge_and_unload, save the result, and give that."
    )
