"""Open any MODEL: a run folder, a Hugging Face folder or Hub id, or a file of weights."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..building import architectures
from ..building.token_rows import set_rows
from ..config import ModelConfig
from ..edits.record import Edits, compare_edits
from ..faster import VOCAB_MULTIPLE
from ..lora import merge_adapters
from ..model import GPTModel, State
from ..support.errors import UserError, explained, warn
from ..text.hub import Fetch, file_in, hub_file
from ..text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from .bases import BASE_FOLDER, locate_base, model_path, remember_run, run_folder_of
from .book_format import from_state_dict
from .checkpoint import Checkpoint, has_checkpoint, is_checkpoint, load_latest, parse_checkpoint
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
    if saved.base:
        remember_run(folder)
        base, _ = _open_base(saved.base, folder, saved.cfg.model.n_heads, needed_by)
        set_rows(base.weights, saved.base.get("rows", {}))
        saved.weights = base.weights | saved.weights


def _open_base(
    record: dict, folder: Path, n_heads: int | None, needed_by: Sequence[Path]
) -> tuple[Pretrained, dict]:
    """The model to which the folder's adapters belong, and where and how it was found."""
    needed_by = (*needed_by, folder.resolve())
    name = locate_base(record["name"], folder, needed_by)
    about = f"{folder} holds only LoRA adapters, for the base model {record['name']}"
    remedy = f"Put that model back as it was, or copy or link it to {folder / BASE_FOLDER}."
    try:
        base = merged(load_pretrained(name, n_heads, record["tokenizer"], needed_by))
    except UserError as error:
        fault = f"which is missing or cannot be read ({str(error).partition('. ')[0]})"
        raise UserError(f"{about}, {fault}. {remedy}") from None
    found = {"name": name, "sha256": checksum_of(base.weights)}
    if record.get("sha256") not in (None, found["sha256"]):
        raise UserError(f"{about}, but the weights of {name} have changed since. {remedy}")
    return base, record | found


def as_trained(
    stored: Pretrained, edit: Path | Callable | None, label: str, allow_missing: bool = False
) -> GPTModel:
    """The plain model. It warns if its edits are not those that these weights were trained with."""
    cfg, weights, recorded = stored.cfg, stored.weights, stored.edits
    loaded = architectures.edit_for_weights(
        cfg, weights, recorded, edit, label, False, allow_missing
    )
    model = architectures.model_with(cfg, weights, loaded, stored.seed)
    if recorded:
        present = architectures.edits_in(model).of_the_model
        warn(compare_edits(recorded.of_the_model, present, label, False, allow_missing))
    vars(model)["_base"] = stored.base, (stored.base_record or {}).get("rows", {})  # for an export
    return model


def load_pretrained(
    model: str,
    n_heads: int | None = None,
    tokenizer_name: str | None = None,
    needed_by: Sequence[Path] = (),
) -> Pretrained:
    """`needed_by` are the LoRA runs that are being opened, if this is their base."""
    path = model_path(model)
    is_own_base = path.resolve() in needed_by  # earlier releases let a run write into its base
    if is_own_base and not (path / "config.json").is_file():
        raise UserError(f"{model} holds those adapters themselves.")
    if has_checkpoint(path) and not is_own_base and Path(model).name not in WEIGHT_FILES:
        saved, warning = load_latest(path)
        warn(warning)
        stored = _from_checkpoint(saved, path, needed_by)
    elif not path.is_file():
        fetch = _fetcher(model, path)
        if not fetch("config.json") and (file := fetch("adapter_config.json")):
            named = {"name": base_of_adapter(read_json(file), model), "tokenizer": tokenizer_name}
            return _from_peft(fetch, file, model, *_open_base(named, path, n_heads, needed_by))
        stored = _from_hf(fetch, model, tokenizer_name)
    elif is_checkpoint(contents := load_tensor_file(path)):
        stored = _from_checkpoint(parse_checkpoint(contents, path), path, needed_by)
    else:
        cfg, weights = from_state_dict(contents, model, n_heads)
        stored = _checked(cfg, weights, load_tokenizer(tokenizer_name or "gpt2"), model)
    if n_heads not in (None, heads := stored.cfg.n_heads):
        raise UserError(f"{model} has {heads} heads, not {n_heads}. Leave out --n-heads.")
    own = stored.tokenizer
    if tokenizer_name and load_tokenizer(tokenizer_name).fingerprint != own.fingerprint:
        raise UserError(f"Wrong tokenizer: {model} has its own, {own.name}. Leave out --tokenizer.")
    return stored


def _from_checkpoint(saved: Checkpoint, path: Path, needed_by: Sequence[Path]) -> Pretrained:
    """Its weights are checked later, against its own model, which may be edited."""
    run, cfg, seed = run_folder_of(path), saved.cfg.model, saved.cfg.seed
    add_base_weights(saved, run, (*needed_by, path.resolve()))
    named = saved.base["name"] if saved.base else str(saved.cfg.init_from)
    base = locate_base(named, run, ()) if cfg.lora_rank else None
    record = saved.base and saved.base | {"name": base}
    return Pretrained(cfg, saved.weights, saved.tokenizer, saved.edits, seed, base, record)


def _from_hf(fetch: Fetch, label: str, tokenizer_name: str | None) -> Pretrained:
    cfg, weights = read_hf(fetch, label)
    try:
        own = find_tokenizer(label, fetch)
    except UserError:
        if not tokenizer_name:
            raise
        own = None  # it is damaged, and the user has named another
    tokenizer = own or load_tokenizer(tokenizer_name or "gpt2")
    return _checked(cfg, weights, tokenizer, label, is_its_own=bool(own))


def _checked(
    cfg: ModelConfig, weights: State, tokenizer: Tokenizer, label: str, is_its_own: bool = False
) -> Pretrained:
    """Another program's model, less its padding. Beside its own tokenizer, any amount will do."""
    rows, size = cfg.vocab_size, tokenizer.vocab_size
    if rows not in (size, size + -size % VOCAB_MULTIPLE) and not (is_its_own and rows > size):
        raise UserError(
            f"Wrong tokenizer: {label} has a vocabulary of {rows:,}, and {tokenizer.name} has "
            f"{size:,}. Name the one it was trained with in --tokenizer."
        )
    architectures.check_weights(architectures.meta_model(cfg), weights, label)
    for name in weights:  # in place, so that no weight is in memory twice
        weights[name] = weights[name].detach().float().contiguous()
    weights["tok_emb.weight"] = weights["tok_emb.weight"][:size]
    head = weights["tok_emb.weight" if cfg.tie_head else "out_head.weight"]
    weights["out_head.weight"] = head[:size]
    return Pretrained(replace(cfg, vocab_size=size), weights, tokenizer)


def _from_peft(fetch: Fetch, file: Path, label: str, base: Pretrained, record: dict) -> Pretrained:
    own, name = find_tokenizer(label, fetch) or base.tokenizer, record["name"]
    if own.vocab != base.tokenizer.vocab:
        raise UserError(f"{label} has other tokens than its base, {name}. Merge it with PEFT.")
    extras: dict = own.extras | {"generation": base.tokenizer.generation | own.generation}
    tokenizer = Tokenizer(own.name, own.vocab, own.merges, **extras)
    if Path(name).exists() and name not in OPENAI_MODELS:
        record["name"] = str(Path(name).resolve())
    fault = f"{label} does not fit its base model, {name}"
    remedy = "Check base_model_name_or_path in its adapter_config.json."
    with explained(fault, remedy, LookupError, TypeError, ValueError, RuntimeError):
        adapters, record["rows"] = read_peft(fetch, read_json(file), base.cfg, label)
        set_rows(base.weights, record["rows"])
        cfg = widen_adapters(base.cfg, weights := base.weights | adapters, 1)
    architectures.check_weights(architectures.meta_model(cfg), weights, label)
    return Pretrained(cfg, weights, tokenizer, base.edits, base.seed, record["name"], record)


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
