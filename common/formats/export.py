"""Write a model in another tool's format, whole or not at all."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ..building.architectures import edits_in
from ..edits.record import FUNCTION, some_parts
from ..lora import is_adapter, merge_adapters
from ..model import STOCK_WEIGHT, GPTModel
from ..support.errors import UserError, printable, quoted
from ..support.storage import atomic_write
from ..text.chat.messages import Unusable
from ..text.tokenizer import Tokenizer
from .bases import refuse_own_source, refuse_what_runs_need
from .book_format import book_config, to_book
from .gguf_format import ollama_modelfile, write_gguf
from .hf_format import TOKENIZER_FILES, write_hf
from .hf_llama import FAMILIES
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
) -> str:
    """Returns how to open the result."""
    check_destination(out, to, overwrite, [model, *filter(None, [tokenizer_name])], force, dtype)
    stored = load_pretrained(model, n_heads, tokenizer_name)
    if stored.base:
        refuse_own_source(out, _replaced(out, to), [stored.base])
    if stored.edits and not allow_missing_edits:
        _refuse_edited(stored.edits.of_the_model, model)
    plain = as_trained(stored, edit, model, allow_missing_edits)
    return write_model(
        plain, stored.tokenizer, to, out, model, stored.base, allow_missing_edits, dtype
    )


def _refuse_edited(parts: Iterable[str], label: str, is_allowed: bool = False) -> None:
    """An edit that has only set or frozen some weights leaves a stock model behind."""
    if edited := [part for part in parts if part != FUNCTION]:
        fault = f"{label} is not a stock model: it has edits in {some_parts(edited)}"
        if not is_allowed:
            raise UserError(
                f"{fault}. Another program would run its weights without them. If they change "
                "nothing that it computes, add --allow-missing-edits."
            )
        print(f"Warning: {printable(fault)}, which the export lacks", file=sys.stderr)


def write_model(
    plain: GPTModel,
    tokenizer: Tokenizer,
    to: str,
    out: Path,
    model: str,
    base: str | None = None,
    allow_missing_edits: bool = False,
    dtype: str = "fp32",
) -> str:
    _refuse_edited(edits_in(plain).of_the_model, model, allow_missing_edits)
    cfg, weights = plain.cfg, {name: tensor.cpu() for name, tensor in plain.weights().items()}
    if added := [n for n in weights if not (STOCK_WEIGHT.fullmatch(n) or is_adapter(n))]:
        raise UserError(f"No other program has a place for {model}'s {some_parts(added)}.")
    if to != "peft":
        merge_adapters(weights)
    elif not cfg.lora_rank:
        raise UserError(f"{model} was not trained with --lora, so it has no adapters. Use --to hf.")
    elif "_edit_fingerprint" in vars(plain):
        raise UserError(f"An edit may have changed {model}'s frozen weights. Use --to hf.")
    if to == "book" and cfg.arch != "gpt2":
        family = FAMILIES[cfg.arch]
        raise UserError(
            f"{model} is a {family}, which the book's GPTModel cannot hold. Use --to hf."
        )
    if to not in FOLDERS and cfg.exact_gelu:
        raise UserError(f"{model} has the exact GELU, and --to {to} only tanh's. Use --to hf.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if to == "book":
        with atomic_write(out) as file:
            torch.save(to_book(cfg, weights), file)
        tie = "model.out_head.weight = model.tok_emb.weight\n" if cfg.tie_head else ""
        return (
            f"Wrote {out}. Its tokenizer is {tokenizer.name}. With the book's GPTModel:\n"
            f"GPT_CONFIG = {book_config(cfg)}\n"
            f"model = GPTModel(GPT_CONFIG)\n{tie}"
            f"model.load_state_dict(torch.load({str(out)!r}, weights_only=True))"
        )
    room = max(min(cfg.context_length // 2, 50), 1)  # GPT-2 fails past its last position
    if to == "gguf":
        with _staging(Path(f"{out}.{STAGING}")) as staging:
            write_gguf(staging / "model.gguf", cfg, weights, tokenizer, dtype)
            (staging / "model.gguf").replace(out)
        command = ["llama-completion", "-m", out, "-p", "Once", "-n", room]
        ollama = ""
        if tokenizer.config.get("chat_template"):  # then it holds a conversation
            command = ["llama-cli", "-m", out, "-c", min(cfg.context_length, 4096)]
            with suppress(UserError, Unusable):  # a template that we cannot run
                ollama = (
                    f"\nFor Ollama, save this as Modelfile:\n{ollama_modelfile(out, tokenizer)}"
                )
        return (
            f"Wrote {out}. The model knows {cfg.context_length:,} positions, so its text gets "
            f"worse beyond that many tokens. With llama.cpp:\n{quoted(*command)}{ollama}"
        )
    # An existing folder may be a mount point, and no file can be renamed into one from outside.
    with _staging(out / STAGING if out.is_dir() else Path(f"{out}.{STAGING}")) as staging:
        if to == "peft":
            base = f"openai-community/{base}" if base in OPENAI_MODELS else str(base)
            write_peft(staging, cfg, weights, tokenizer, base, vars(plain).get("_rows"))
        else:
            write_hf(staging, cfg, weights, tokenizer)
        out.mkdir(exist_ok=True)
        written = {file.name for file in staging.iterdir()}
        for name in set(FOLDERS[to]) - written:
            (out / name).unlink(missing_ok=True)
        for name in written:
            (staging / name).replace(out / name)
    if to == "peft":
        is_ours = Path(str(base)).exists() and not Path(str(base), "config.json").exists()
        first = f" First convert its base, {base}, with --to hf, and load that in its place."
        return (
            f"Wrote {out}.{first if is_ours else ''} With transformers and PEFT:\n"
            f"base = AutoModelForCausalLM.from_pretrained({base!r})\n"
            f"base.generation_config = GenerationConfig.from_pretrained({str(out)!r})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({str(out)!r})\n"
            f"model = PeftModel.from_pretrained(base, {str(out)!r})"
        )
    chats = tokenizer.config.get("chat_template")
    prompt = [{"role": "user", "content": "Name a fruit."}] if chats else "Once"
    return (
        f"Wrote {out}. With transformers:\n"
        f"pipeline('text-generation', model={str(out)!r}, max_new_tokens={room})({prompt!r})"
    )


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """In plain sight, and under a fixed name: the next try clears what a killed one left."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _replaced(out: Path, to: str) -> list[Path]:
    return [out / name for name in FOLDERS[to]] if to in FOLDERS else [out]


def check_destination(
    out: Path,
    to: str,
    overwrite: bool,
    sources: list[str],
    force: bool = False,
    dtype: str = "fp32",
) -> None:
    if dtype != "fp32" and (dtype, to) != ("q8_0", "gguf"):
        raise UserError(f"--to {to} has no --dtype {dtype}. Use fp32, or q8_0 with --to gguf.")
    refuse_own_source(out, _replaced(out, to), sources)
    if out.exists() and out.is_dir() != (to in FOLDERS):
        kind, wanted = ("folder", "file") if out.is_dir() else ("file", "folder")
        raise UserError(f"--out {out} already exists as a {kind}. --to {to} writes a {wanted}.")
    is_taken = any(file.name != STAGING for file in out.iterdir()) if out.is_dir() else out.exists()
    if is_taken and not overwrite:
        raise UserError(f"{out} already exists. Choose another --out, or add --overwrite.")
    if to == "peft" and (out / "config.json").is_file():
        raise UserError(
            f"{out} holds a whole model, to which transformers would then add the adapters. "
            "Choose another --out."
        )
    if is_taken and not force:
        refuse_what_runs_need(out, _replaced(out, to))
