"""A run's adapters as a folder that Hugging Face's PEFT library loads on top of the base model."""

from pathlib import Path

from ..config import ModelConfig
from ..lora import is_adapter
from ..model import State
from ..text.tokenizer import Tokenizer
from .hf_format import to_hf, write_json, write_tensors, write_tokenizer

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json")


def write_peft(
    folder: Path, cfg: ModelConfig, weights: State, tokenizer: Tokenizer, base: str
) -> None:
    # Where transformers has three layers for our qkv, each gets its rows of B and all of A.
    adapters = to_hf(cfg, {name: tensor for name, tensor in weights.items() if is_adapter(name)})
    tensors = {
        f"base_model.model.{name[:-1]}{name[-1].upper()}.weight": tensor
        for name, tensor in adapters.items()
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": cfg.lora_rank,
        "lora_alpha": cfg.lora_rank,  # PEFT scales B @ A by alpha / r
        "target_modules": sorted({name.split(".")[-2] for name in adapters}),
        "fan_in_fan_out": cfg.arch == "gpt2",  # its matrices are stored transposed
    }
    write_json(folder / "adapter_config.json", config)
    write_tokenizer(folder, tokenizer, cfg.context_length)
    write_tensors(folder / "adapter_model.safetensors", tensors)
