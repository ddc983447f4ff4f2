"""Hugging Face's folders, to ours and back, without transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..config import ModelConfig
from ..model import State
from ..support.errors import UserError, explained
from ..text.hub import Fetch
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_json import library_tokenizer, normalizers_of, splitting_of
from .hf_config import GPT2_SETTINGS, hf_config, read_config
from .hf_names import GPT2_NAMES, flip_blocks, from_hf, join_qkv, to_hf, with_qkv_biases
from .torch_file import COPY_AGAIN, load_tensor_file

NAMES, SUPPORTED_SETTINGS = GPT2_NAMES, GPT2_SETTINGS  # as release 0.1 called them
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "tokenizer.model"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja"),
)


def read_hf(fetch: Fetch, label: str) -> tuple[ModelConfig, State]:
    if not (config := fetch("config.json")):
        raise UserError(
            f"{label} has neither a checkpoint.pt nor a config.json. "
            "Give a run folder that has saved, a Hugging Face folder, or a .pth file itself."
        )
    cfg = read_config(read_json(config), label)  # first, so that nothing large is fetched in vain
    weights = from_hf(_read_tensors(fetch, label))
    shared = weights.get("tok_emb.weight", weights.get("out_head.weight"))
    if cfg.tie_head and shared is not None:  # a file may keep either name of the shared matrix
        weights["tok_emb.weight"] = weights["out_head.weight"] = shared
    return cfg, flip_blocks(weights) if cfg.arch == "gpt2" else join_qkv(weights)


def _read_tensors(fetch: Fetch, label: str) -> State:
    for name in WEIGHT_FILES:
        if whole := fetch(name):
            return load_tensor_file(whole)
        if index := fetch(f"{name}.index.json"):
            tensors: State = {}
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                if not (path := fetch(Path(shard).name)):
                    raise UserError(f"{label} lacks {shard}. {COPY_AGAIN}")
                tensors |= load_tensor_file(path)
            return tensors
    raise UserError(f"{label} has no model.safetensors. {COPY_AGAIN}")


def read_json(path: Path) -> dict:
    with explained(f"{path} is damaged", COPY_AGAIN, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))


def write_hf(folder: Path, cfg: ModelConfig, weights: State, tokenizer: Tokenizer) -> None:
    weights = {k: v for k, v in weights.items() if not (cfg.tie_head and k == "out_head.weight")}
    weights = with_qkv_biases(cfg, weights) if cfg.arch == "gpt2" else weights
    write_json(folder / "config.json", hf_config(cfg) | _role_ids(tokenizer))
    write_tokenizer(folder, tokenizer, cfg.context_length)
    write_tensors(folder / "model.safetensors", to_hf(cfg, weights))


def write_tensors(path: Path, tensors: State) -> None:
    owners = {tensor.data_ptr(): name for name, tensor in tensors.items()}  # an edit may tie some
    tensors = {k: v if owners[v.data_ptr()] == k else v.clone() for k, v in tensors.items()}
    with explained("Could not write the weights", "Free some space.", SafetensorError):
        save_file(tensors, path, {"format": "pt"})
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
    generation = _role_ids(tokenizer) | {"max_length": context_length} | tokenizer.generation
    listed = np.ravel(generation["eos_token_id"]).tolist()
    if others := sorted(tokenizer.end_tokens - set(listed)):  # so it stops wherever we do
        generation["eos_token_id"] = listed + others
    write_json(folder / "generation_config.json", generation)


def write_json(path: Path, document: dict) -> None:
    path.write_text(json.dumps(document, indent=1), encoding="ascii")


def _role_ids(tokenizer: Tokenizer) -> dict:
    return {f"{role}_token_id": tokenizer.role_id(role) for role in ("bos", "eos")}
