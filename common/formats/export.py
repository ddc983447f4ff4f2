"""Write a model in another tool's format, whole or not at all."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ..building.architectures import edits_in
from ..config import ModelConfig
from ..edits.record import FUNCTION, Edits
from ..lora import is_adapter, merge_adapters
from ..model import STOCK_WEIGHT, GPTModel, State
from ..support.errors import UserError, quoted, some_of, warn
from ..support.storage import atomic_write
from ..text.chat.messages import Unusable
from ..text.tokenizer import Tokenizer
from .bases import refuse_own_source, refuse_what_runs_need
from .book_format import book_config, to_book
from .gguf_format import ollama_modelfile, write_gguf
from .hf_format import TOKENIZER_FILES, write_hf
from .peft_format import ADAPTER_FILES, write_peft
from .weights import OPENAI_MODELS, as_trained, load_pretrained

STAGING = "gptspeed-partial"
# What is replaced in a folder, as an earlier model's file would be read together with ours.
FOLDERS = {
    "peft": (*ADAPTER_FILES, *TOKENIZER_FILES, "generation_config.json"),
    "hf": (*ADAPTER_FILES, *TOKENIZER_FILES, "model.safetensors", "config.json"),
}


def export(
    model: str,
    to: str,
    out: Path,
    overwrite: bool = False,
    n_heads: int | None = None,
    tokenizer_name: str | None = None,
    edit: Path | Callable | None = None,
    allow_missing_edits: bool = False,
    force: bool = False,
    dtype: str = "fp32",
    opened: tuple[GPTModel, Tokenizer] | None = None,
) -> str:
    """Returns how to open the result. `opened` is the same model, if it is in memory already."""
    if dtype != "fp32" and (dtype, to) != ("q8_0", "gguf"):
        raise UserError(f"--to {to} has no --dtype {dtype}. Use fp32, or q8_0 with --to gguf.")
    replaced = [out / name for name in FOLDERS[to]] if to in FOLDERS else [out]
    refuse_own_source(out, replaced, [model, tokenizer_name])
    if _is_taken(out, to, overwrite) and not force:
        refuse_what_runs_need(out, replaced)
    if not opened:
        stored = load_pretrained(model, n_heads, tokenizer_name)
        if stored.edits and not allow_missing_edits:
            _refuse_edited(stored.edits, model)
        opened = as_trained(stored, edit, model, allow_missing_edits), stored.tokenizer
    plain, tokenizer = opened
    base, rows = vars(plain).get("_base", (None, {}))  # a user may have built the model
    refuse_own_source(out, replaced, [base])
    _refuse_edited(edits_in(plain), model, allow_missing_edits)
    cfg, weights = plain.cfg, _weights_for(to, plain, model)
    base = f"openai-community/{base}" if base in OPENAI_MODELS else str(base)
    with _staged(out, to) as folder:
        if to == "book":
            with atomic_write(folder / out.name) as file:
                torch.save(to_book(cfg, weights), file)
        elif to == "gguf":
            write_gguf(folder / out.name, cfg, weights, tokenizer, dtype)
        elif to == "peft":
            write_peft(folder, cfg, weights, tokenizer, base, rows)
        else:
            write_hf(folder, cfg, weights, tokenizer)
    return f"Wrote {out}. " + "\n".join(_how_to_open(out, to, cfg, tokenizer, base))


def _is_taken(out: Path, to: str, overwrite: bool) -> bool:
    """Whether something is there. It is refused unless it may be overwritten."""
    if out.exists() and out.is_dir() != (to in FOLDERS):
        kind, wanted = ("folder", "file") if out.is_dir() else ("file", "folder")
        raise UserError(f"--out {out} already exists as a {kind}. --to {to} writes a {wanted}.")
    is_taken = any(file.name != STAGING for file in out.iterdir()) if out.is_dir() else out.exists()
    if is_taken and not overwrite:
        raise UserError(f"{out} already exists. Choose another --out, or add --overwrite.")
    if to == "peft" and (out / "config.json").is_file():  # transformers would apply them to it
        raise UserError(f"{out} holds a whole model. Choose another --out for the adapters.")
    return is_taken


def _refuse_edited(edits: Edits, label: str, is_allowed: bool = False) -> None:
    """An edit that has only set or frozen some weights leaves a stock model behind."""
    if edited := [part for part in edits.of_the_model if part != FUNCTION]:
        fault = f"{label} is not a stock model: it has edits in {some_of(edited, 8)}"
        if not is_allowed:
            raise UserError(
                f"{fault}. Another program would run its weights without them. If they change "
                "nothing that it computes, add --allow-missing-edits."
            )
        warn(f"{fault}, which the export lacks")


def _weights_for(to: str, plain: GPTModel, model: str) -> State:
    """It refuses a model that this format cannot hold."""
    cfg, weights = plain.cfg, {name: tensor.cpu() for name, tensor in plain.weights().items()}
    if added := [n for n in weights if not (STOCK_WEIGHT.fullmatch(n) or is_adapter(n))]:
        raise UserError(f"No other program has a place for {model}'s {some_of(added, 8)}.")
    if to != "peft":
        merge_adapters(weights)
    elif not cfg.lora_rank:
        raise UserError(f"{model} was not trained with --lora, so it has no adapters. Use --to hf.")
    elif "_edit_fingerprint" in vars(plain):
        raise UserError(f"An edit may have changed {model}'s frozen weights. Use --to hf.")
    if to == "book" and cfg.arch != "gpt2":
        family = cfg.arch.capitalize()
        raise UserError(f"The book's GPTModel cannot hold {model}, a {family}. Use --to hf.")
    if to not in FOLDERS and cfg.exact_gelu:
        raise UserError(f"{model} has the exact GELU, and --to {to} only tanh's. Use --to hf.")
    return weights


def _how_to_open(
    out: Path, to: str, cfg: ModelConfig, tokenizer: Tokenizer, base: str
) -> Iterator[str]:
    name, chats = repr(str(out)), tokenizer.config.get("chat_template")
    room = max(min(cfg.context_length // 2, 50), 1)  # GPT-2 fails past its last position
    if to == "book":
        yield f"Its tokenizer is {tokenizer.name}. With the book's GPTModel:"
        yield f"GPT_CONFIG = {book_config(cfg)}\nmodel = GPTModel(GPT_CONFIG)"
        if cfg.tie_head:
            yield "model.out_head.weight = model.tok_emb.weight"
        yield f"model.load_state_dict(torch.load({name}, weights_only=True))"
    elif to == "gguf":
        yield f"Its text gets worse after {cfg.context_length:,} tokens. With llama.cpp:"
        if chats:
            yield quoted("llama-cli", "-m", out, "-c", min(cfg.context_length, 4096))
            with suppress(UserError, Unusable):  # a template that we cannot run
                yield f"For Ollama, save this as Modelfile:\n{ollama_modelfile(out, tokenizer)}"
        else:
            yield quoted("llama-completion", "-m", out, "-p", "Once", "-n", room)
    elif to == "peft":
        is_ours = Path(base).exists() and not Path(base, "config.json").exists()
        first = f"First convert its base, {base}, with --to hf, and load that in its place. "
        yield f"{first if is_ours else ''}With transformers and PEFT:"
        yield f"base = AutoModelForCausalLM.from_pretrained({base!r})"
        yield f"base.generation_config = GenerationConfig.from_pretrained({name})"
        yield f"tokenizer = AutoTokenizer.from_pretrained({name})"
        yield f"model = PeftModel.from_pretrained(base, {name})"
    else:
        prompt = [{"role": "user", "content": "Name a fruit."}] if chats else "Once"
        yield "With transformers:"
        yield f"pipeline('text-generation', model={name}, max_new_tokens={room})({prompt!r})"


@contextmanager
def _staged(out: Path, to: str) -> Iterator[Path]:
    """A folder to write into, under a fixed name: the next try clears what a killed one left."""
    # An existing `out` may be a mount point, and no file can be renamed into one from outside.
    staging = out / STAGING if out.is_dir() else Path(f"{out}.{STAGING}")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        (folder := out if to in FOLDERS else out.parent).mkdir(exist_ok=True)
        written = {file.name for file in staging.iterdir()}
        for name in set(FOLDERS.get(to, ())) - written:
            (folder / name).unlink(missing_ok=True)
        for name in written:
            (staging / name).replace(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
