"""Write a model in another tool's format, whole or not at all."""

import shutil
from pathlib import Path

import torch

from ..support.errors import UserError, quoted
from ..support.storage import atomic_write
from .book_format import book_config, to_book
from .gguf_format import write_gguf
from .hf_format import write_hf
from .stock import refuse_edited
from .weights import load_pretrained


def export(
    model: str,
    to: str,
    out: Path,
    overwrite: bool = False,
    n_heads: int | None = None,
    tokenizer_name: str | None = None,
) -> str:
    """Returns how to open the result."""
    _check_destination(out, to, overwrite)
    stored = load_pretrained(model, n_heads, tokenizer_name)
    cfg, weights, tokenizer = stored.cfg, stored.weights, stored.tokenizer
    if to == "book" and cfg.arch != "gpt2":
        raise UserError(f"{model} is a Qwen3, which the book's GPTModel cannot hold. Use --to hf.")
    if to != "hf" and cfg.exact_gelu:
        raise UserError(f"{model} has the exact GELU, and --to {to} only tanh's. Use --to hf.")
    refuse_edited(cfg, weights, model)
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
    # In plain sight, and under a fixed name: the next try clears what a killed one left.
    staging = Path(f"{out.resolve()}.gptspeed-partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        if to == "gguf":
            write_gguf(staging / "model.gguf", cfg, weights, tokenizer)
            (staging / "model.gguf").replace(out)
        else:
            write_hf(staging, cfg, weights, tokenizer)
            out.mkdir(exist_ok=True)
            (out / "tokenizer.json").unlink(missing_ok=True)  # an old one would outrank our files
            for written in staging.iterdir():
                written.replace(out / written.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    room = max(min(cfg.context_length // 2, 50), 1)  # GPT-2 fails past its last position
    if to == "gguf":
        command = quoted("llama-completion", "-m", out, "-p", "Once", "-n", room)
        return f"Wrote {out}. With llama.cpp:\n{command}"
    return (
        f"Wrote {out}. With transformers:\n"
        f"pipeline('text-generation', model={str(out)!r}, max_new_tokens={room})('Once')"
    )


def _check_destination(out: Path, to: str, overwrite: bool) -> None:
    if out.exists() and out.is_dir() != (to == "hf"):
        kind, wanted = ("folder", "file") if out.is_dir() else ("file", "folder")
        raise UserError(f"--out {out} already exists as a {kind}. --to {to} writes a {wanted}.")
    if not overwrite and (out.is_file() or (out.is_dir() and any(out.iterdir()))):
        raise UserError(f"{out} already exists. Choose another --out, or add --overwrite.")
