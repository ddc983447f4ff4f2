"""Open any MODEL: a run folder, a Hugging Face folder or Hub id, or a file of weights."""

import hashlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..building.architectures import (
    check_weights,
    edit_for_weights,
    edits_in,
    meta_model,
    model_with,
)
from ..building.token_rows import set_rows
from ..config import ModelConfig
from ..edits.record import Edits, compare_edits
from ..faster import VOCAB_MULTIPLE
from ..lora import merge_adapters
from ..model import GPTModel, State
from ..support.errors import UserError, first_line, printable
from ..text.download import Fetch, file_in, hub_file
from ..text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from .bases import BASE_FOLDER, locate_base, model_path, remember_run, run_folder_of
from .book_format import find_state, from_book
from .checkpoint import Checkpoint, has_checkpoint, is_checkpoint, load_latest, parse_checkpoint
from .gpt2_state import from_gpt2_state, has_gpt2_names
from .hf_format import WEIGHT_FILES, read_hf, read_json
from .peft_format import base_of_adapter, read_peft, widen_adapters
from .torch_file import load_tensor_file

OPENAI_MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".gguf")


@dataclass(frozen=True)
class Pretrained:
    cfg: ModelConfig
    weights: State  # fp32, on the CPU, under our names, without padding
    tokenizer: Tokenizer
    edits: Edits | None = field(default_factory=Edits)  # None if its release did not record them
    seed: int = 0
    base: str | None = None  # if it has adapters, the model to which they were added
    base_record: dict | None = None  # of that model, as a checkpoint's `base`


def merged(stored: Pretrained) -> Pretrained:
    """As an ordinary model, with any adapters added to their matrices."""
    merge_adapters(stored.weights)
    return replace(stored, cfg=replace(stored.cfg, lora_rank=0), base=None, base_record=None)


def checksum_of(weights: State) -> str:
    content = hashlib.sha256()
    for name in sorted(weights):
        content.update(f"{name} {list(weights[name].shape)}".encode())
        content.update(weights[name].contiguous().reshape(-1).numpy().data)
    return content.hexdigest()


def add_base_weights(saved: Checkpoint, folder: Path, needed_by: Sequence[Path] = ()) -> None:
    """A LoRA run stores only its adapters. Fetch the rest, and check that it is the very same."""
    if not saved.base:
        return
    remember_run(folder)
    needed_by = (*needed_by, folder.resolve())
    name = locate_base(saved.base["name"], folder, needed_by)
    about = f"{folder} holds only LoRA adapters, for the base model {saved.base['name']}"
    remedy = f"Put that model back as it was, or copy or link it to {folder / BASE_FOLDER}."
    n_heads, tokenizer = saved.cfg.model.n_heads, saved.base["tokenizer"]
    try:
        base = merged(load_pretrained(name, n_heads, tokenizer, needed_by))
    except UserError as error:
        cause = str(error).partition(". ")[0]
        raise UserError(
            f"{about}, which is missing or cannot be read ({cause}). {remedy}"
        ) from None
    if checksum_of(base.weights) != saved.base["sha256"]:
        raise UserError(f"{about}, but the weights of {name} have changed since. {remedy}")
    set_rows(base.weights, saved.base.get("rows", {}))
    saved.weights = base.weights | saved.weights


def as_trained(
    stored: Pretrained, edit: Path | Callable | None, label: str, allow_missing: bool = False
) -> GPTModel:
    """The plain model. It warns if its edits are not those that these weights were trained with."""
    cfg, weights, recorded = stored.cfg, stored.weights, stored.edits
    loaded = edit_for_weights(cfg, weights, recorded, edit, label, False, allow_missing)
    model = model_with(cfg, weights, loaded, stored.seed)
    present = edits_in(model).of_the_model
    if recorded and (
        warning := compare_edits(recorded.of_the_model, present, label, False, allow_missing)
    ):
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    vars(model)["_rows"] = (stored.base_record or {}).get("rows")  # its adapters' export needs them
    return model


def load_pretrained(
    model: str,
    n_heads: int | None = None,
    tokenizer_name: str | None = None,
    needed_by: Sequence[Path] = (),
) -> Pretrained:
    """`needed_by` are the LoRA runs that are being opened, if this is their base."""
    saved = _read(model, n_heads, tokenizer_name, needed_by)
    if isinstance(saved, Pretrained):
        return saved
    cfg, weights, own = (
        saved if isinstance(saved, tuple) else (saved.cfg.model, saved.weights, saved.tokenizer)
    )
    if n_heads not in (None, cfg.n_heads):
        raise UserError(f"{model} has {cfg.n_heads} heads, not {n_heads}. Leave out --n-heads.")
    tokenizer = own if own and not tokenizer_name else load_tokenizer(tokenizer_name or "gpt2")
    if own and own.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"Wrong tokenizer: {model} was trained with {own.name}, not {tokenizer.name}. "
            "Leave out --tokenizer."
        )
    tokenizer = own or tokenizer  # the same ids, but only its own has its chat template
    if isinstance(saved, Checkpoint):  # its weights are checked against its own model
        run = run_folder_of(model_path(model))
        named = saved.base["name"] if saved.base else str(saved.cfg.init_from)
        base = locate_base(named, run, ()) if cfg.lora_rank else None
        record = saved.base and saved.base | {"name": base}
        return Pretrained(cfg, weights, tokenizer, saved.edits, saved.cfg.seed, base, record)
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


def _read(
    model: str, n_heads: int | None, tokenizer_name: str | None, needed_by: Sequence[Path]
) -> Checkpoint | Pretrained | tuple[ModelConfig, State, Tokenizer | None]:
    path = model_path(model)
    if path.resolve() in needed_by:  # earlier releases let a run write into its base's own folder
        if not (path / "config.json").is_file():
            raise UserError(f"{model} holds those adapters themselves.")
    elif has_checkpoint(path) and Path(model).name not in WEIGHT_FILES:
        saved, warning = load_latest(path)
        if warning:
            print(f"Warning: {printable(warning)}", file=sys.stderr)
        add_base_weights(saved, path, needed_by)
        return saved
    elif path.is_file():
        contents = load_tensor_file(path)
        if is_checkpoint(contents):
            saved = parse_checkpoint(contents, path)
            add_base_weights(saved, run_folder_of(path), (*needed_by, path.resolve()))
            return saved
        state = find_state(contents, model)
        if has_gpt2_names(state):
            return *from_gpt2_state(contents, state, model, n_heads), None
        return *from_book(state, model, n_heads), None
    fetch = _fetcher(model, path)
    if not fetch("config.json") and (file := fetch("adapter_config.json")):
        return _adapted(model, fetch, read_json(file), n_heads, tokenizer_name, needed_by)
    cfg, weights = read_hf(fetch, model)
    try:
        return cfg, weights, find_tokenizer(model, fetch)
    except UserError:
        if not tokenizer_name:
            raise
        return cfg, weights, None  # its own is unreadable, and the user has named another


def _adapted(
    model: str,
    fetch: Fetch,
    config: dict,
    n_heads: int | None,
    tokenizer_name: str | None,
    needed_by: Sequence[Path],
) -> Pretrained:
    """The base model that a PEFT folder names, with that folder's adapters."""
    folder, named = model_path(model), base_of_adapter(config, model)
    needed_by = (*needed_by, folder.resolve())
    name = locate_base(named, folder, needed_by)
    try:
        base = merged(load_pretrained(name, n_heads, tokenizer_name, needed_by))
    except UserError as error:
        raise UserError(
            f"{model} holds only LoRA adapters, for the base model {named}, which cannot be read "
            f"({str(error).partition('. ')[0]}). Copy or link it to {folder / BASE_FOLDER}."
        ) from None
    own = find_tokenizer(model, fetch) or base.tokenizer
    if own.vocab != base.tokenizer.vocab:
        raise UserError(f"{model} has other tokens than its base, {named}. Merge it with PEFT.")
    generation = base.tokenizer.generation | own.generation
    extras: dict = own.extras | {"generation": generation}
    tokenizer = Tokenizer(own.name, own.vocab, own.merges, **extras)
    name = str(Path(name).resolve()) if Path(name).exists() and name not in OPENAI_MODELS else name
    record: dict = {"name": name, "tokenizer": tokenizer_name, "sha256": checksum_of(base.weights)}
    try:
        adapters, record["rows"] = read_peft(fetch, config, base.cfg, model)
        set_rows(base.weights, record["rows"])
        cfg = widen_adapters(base.cfg, weights := base.weights | adapters, 1)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{model} does not fit its base model, {named} ({first_line(error)}). Check "
            "base_model_name_or_path in its adapter_config.json."
        ) from None
    check_weights(meta_model(cfg), weights, model)
    return Pretrained(cfg, weights, tokenizer, base.edits, base.seed, name, record)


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
