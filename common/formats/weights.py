"""Open any MODEL: a run folder, a Hugging Face folder or Hub id, or a file of weights."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..building.architectures import check_weights, edits_in, meta_model, model_with
from ..building.edit_file import load_edit
from ..config import ModelConfig
from ..edits.record import Edits, compare_edits
from ..faster import VOCAB_MULTIPLE
from ..lora import merge_adapters
from ..model import GPTModel, State
from ..support.errors import UserError, printable
from ..text.download import Fetch, file_in, hub_file
from ..text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from . import checkpoint
from .book_format import find_state, from_book
from .gpt2_state import from_gpt2_state, has_gpt2_names
from .hf_format import WEIGHT_FILES, read_hf
from .torch_file import load_tensor_file

OPENAI_MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".gguf")
BASE_FOLDER = "base"  # in a LoRA run's folder, for a base model that has moved


@dataclass(frozen=True)
class Pretrained:
    cfg: ModelConfig
    weights: State  # fp32, on the CPU, under our names, without padding
    tokenizer: Tokenizer
    edits: Edits | None = field(default_factory=Edits)  # None if its release did not record them
    seed: int = 0
    base: str | None = None  # if it has adapters, the model to which they were added


def merged(stored: Pretrained) -> Pretrained:
    """As an ordinary model, with any adapters added to their matrices."""
    merge_adapters(stored.weights)
    return replace(stored, cfg=replace(stored.cfg, lora_rank=0), base=None)


def checksum_of(weights: State) -> str:
    content = hashlib.sha256()
    for name in sorted(weights):
        content.update(f"{name} {list(weights[name].shape)}".encode())
        content.update(weights[name].contiguous().reshape(-1).numpy().data)
    return content.hexdigest()


def add_base_weights(saved: checkpoint.Checkpoint, folder: Path) -> None:
    """A LoRA run stores only its adapters. Fetch the rest, and check that it is the very same."""
    if not saved.base:
        return
    moved, named = folder / BASE_FOLDER, saved.base["name"]
    name = str(moved) if moved.exists() else named
    about = f"{folder} holds only LoRA adapters, for the base model {named}"
    remedy = f"Put that model back as it was, or make {moved} a copy of it or a link to it."
    try:
        base = merged(load_pretrained(name, saved.cfg.model.n_heads, saved.base["tokenizer"]))
    except UserError as error:
        cause = str(error).partition(". ")[0]
        raise UserError(
            f"{about}, which is missing or cannot be read ({cause}). {remedy}"
        ) from None
    if checksum_of(base.weights) != saved.base["sha256"]:
        raise UserError(f"{about}, but the weights of {name} have changed since. {remedy}")
    saved.weights = base.weights | saved.weights


def as_trained(
    stored: Pretrained, edit: Path | Callable | None, label: str, allow_missing: bool = False
) -> GPTModel:
    """The plain model. It warns if its edits are not those that these weights were trained with."""
    how = label, False, allow_missing
    if stored.edits and not edit:  # first, or the weights of a missing layer would be the complaint
        compare_edits(stored.edits.code, edits_in(meta_model(stored.cfg)), *how)
        if allow_missing:
            drop_added_weights(stored.cfg, stored.weights)
    model = model_with(stored.cfg, stored.weights, load_edit(edit, stored.edits), stored.seed)
    if warning := stored.edits and compare_edits(stored.edits.of_the_model, edits_in(model), *how):
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    return model


def drop_added_weights(cfg: ModelConfig, weights: State) -> None:
    """Those of layers that a missing edit had added have no place in the model."""
    for name in weights.keys() - meta_model(cfg).state_dict().keys():
        del weights[name]


def load_pretrained(
    model: str, n_heads: int | None = None, tokenizer_name: str | None = None
) -> Pretrained:
    found = _read(model, n_heads, tokenizer_name)
    cfg, weights, own = found if isinstance(found, tuple) else _parts(found)
    if n_heads not in (None, cfg.n_heads):
        raise UserError(f"{model} has {cfg.n_heads} heads, not {n_heads}. Leave out --n-heads.")
    tokenizer = own if own and not tokenizer_name else load_tokenizer(tokenizer_name or "gpt2")
    if own and own.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"Wrong tokenizer: {model} was trained with {own.name}, not {tokenizer.name}. "
            "Leave out --tokenizer."
        )
    tokenizer = own or tokenizer  # the same ids, but only its own has its chat template
    if isinstance(found, checkpoint.Checkpoint):  # its weights are checked against its own model
        base = found.cfg.init_from if cfg.lora_rank else None
        return Pretrained(cfg, weights, tokenizer, found.edits, found.cfg.seed, base)
    size = tokenizer.vocab_size
    # A model that brings its own tokenizer may have any number of spare rows.
    is_padded = cfg.vocab_size == size + -size % VOCAB_MULTIPLE or (own and cfg.vocab_size > size)
    if cfg.vocab_size != size and not is_padded:
        raise UserError(
            f"Wrong tokenizer: {model} has a vocabulary of {cfg.vocab_size:,}, and "
            f"{tokenizer.name} has {size:,}. Name the one it was trained with in --tokenizer."
        )
    check_weights(meta_model(cfg), weights, model)
    for name in weights:  # in place, so that no weight is in memory twice
        weights[name] = weights[name].detach().float().contiguous()
    weights["tok_emb.weight"] = weights["tok_emb.weight"][:size]
    head = weights["tok_emb.weight" if cfg.tie_head else "out_head.weight"]
    weights["out_head.weight"] = head[:size]
    return Pretrained(replace(cfg, vocab_size=size), weights, tokenizer)


def _parts(saved: checkpoint.Checkpoint) -> tuple[ModelConfig, State, Tokenizer | None]:
    return saved.cfg.model, saved.weights, saved.tokenizer


def _read(
    model: str, n_heads: int | None, tokenizer_name: str | None
) -> checkpoint.Checkpoint | tuple[ModelConfig, State, Tokenizer | None]:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for ~nobody)
    if checkpoint.has_checkpoint(path):
        saved, warning = checkpoint.load_latest(path)
        if warning:
            print(f"Warning: {printable(warning)}", file=sys.stderr)
        add_base_weights(saved, path)
        return saved
    if path.name in WEIGHT_FILES and file_in(path.parent, "config.json"):
        path = path.parent
    if path.is_file():
        contents = load_tensor_file(path)
        if checkpoint.is_checkpoint(contents):
            saved = checkpoint.parse_checkpoint(contents, path)
            add_base_weights(saved, path.parent)
            return saved
        state = find_state(contents, model)
        if has_gpt2_names(state):
            return *from_gpt2_state(contents, state, model, n_heads), None
        return *from_book(state, model, n_heads), None
    fetch = _fetcher(model, path)
    cfg, weights = read_hf(fetch, model)
    try:
        return cfg, weights, find_tokenizer(model, fetch)
    except UserError:
        if not tokenizer_name:
            raise
        return cfg, weights, None  # its own is unreadable, and the user has named another


def _fetcher(model: str, path: Path) -> Fetch:
    # The book's download script leaves a folder called gpt2, which holds no model of this kind.
    if model in OPENAI_MODELS and not (path / "config.json").is_file():
        model = f"openai-community/{model}"
    elif path.is_dir():
        return partial(file_in, path)
    elif (
        not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model)
        or model.endswith(WEIGHT_SUFFIXES)
        or ("/" in model and path.parent.is_dir())
    ):
        raise UserError(
            f"{model}: no such file or folder. Give a run folder, a .pth file, a Hugging Face "
            f"folder or Hub id, or one of {', '.join(OPENAI_MODELS)}."
        )
    remedy = "There is no such file or folder here either. Check the name, or give a local copy."
    return partial(hub_file, model, remedy=remedy)
