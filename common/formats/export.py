"""Write a model in another tool's format, whole or not at all."""

import tempfile
from pathlib import Path

import torch

from ..support.errors import UserError
from ..support.storage import atomic_write
from .book_format import book_config, to_book
from .hf_format import write_hf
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
    out.parent.mkdir(parents=True, exist_ok=True)
    if to == "book":
        with atomic_write(out) as file:
            torch.save(to_book(stored.cfg, stored.weights), file)
        return (
            f"Wrote {out}. Its tokenizer is {stored.tokenizer.name}. With the book's GPTModel:\n"
            f"GPT_CONFIG = {book_config(stored.cfg)}\n"
            "model = GPTModel(GPT_CONFIG)\n"
            f"model.load_state_dict(torch.load({str(out)!r}, weights_only=True))"
        )
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as staging:
        write_hf(Path(staging), stored.cfg, stored.weights, stored.tokenizer)
        out.mkdir(exist_ok=True)
        (out / "tokenizer.json").unlink(missing_ok=True)  # an old one would outrank our files
        for written in Path(staging).iterdir():
            written.replace(out / written.name)
    return f"Wrote {out}. With transformers:\npipeline('text-generation', model={str(out)!r})"


def _check_destination(out: Path, to: str, overwrite: bool) -> None:
    if out.exists() and out.is_dir() != (to == "hf"):
        kind, wanted = ("folder", "file") if out.is_dir() else ("file", "folder")
        raise UserError(f"--out {out} already exists as a {kind}. --to {to} writes a {wanted}.")
    if not overwrite and (out.is_file() or (out.is_dir() and any(out.iterdir()))):
        raise UserError(f"{out} already exists. Choose another --out, or add --overwrite.")
