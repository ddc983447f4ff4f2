"""Pieces of argparse that every command uses. Nothing here imports torch, so --help is instant."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..config import PRECISIONS
from ..support.errors import UserError

SEVERAL: dict = {"nargs": "+", "action": "extend"}  # for a flag that takes a list


class _Help(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        plain = action.default in (None, argparse.SUPPRESS) or action.nargs == 0
        return f"{action.help}{'' if plain else ' (default: %(default)s)'}"


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, prog: str | None = None) -> None:
        # Abbreviations would stop working whenever a new flag made them ambiguous.
        super().__init__(
            prog, "%(prog)s [options]", description, formatter_class=_Help, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def whole(minimum: int, maximum: int = 2**53) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not minimum <= int(text) <= maximum:
            limit = f"at least {minimum}" if int(text) < minimum else f"at most {maximum}"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {text}")
        return int(text)

    return whole_number


def real(allowed: Callable[[float], bool], wording: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(float(text)) and allowed(float(text))):
            raise argparse.ArgumentTypeError(f"must be {wording}, not {text}")
        return float(text)

    return number


positive = real(lambda value: value > 0, "above 0")
non_negative = real(lambda value: value >= 0, "0 or more")
fraction = real(lambda value: 0 < value <= 1, "above 0 and at most 1")


def path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise UserError(f"{text}: there is no such user. Give the whole path.") from None


def add_device_options(parser: Parser, precisions: tuple[str, ...] = PRECISIONS) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N, mps or xpu")
    add("--precision", choices=precisions, default="auto", help="the number format of the matmuls")


def add_model_options(parser: Parser, several: bool = False) -> None:
    add = parser.add_argument_group("model").add_argument
    kinds = "a run folder, gpt2, a Hugging Face id or folder, or a .pth file"
    add("--model", required=True, help=kinds, **(SEVERAL if several else {}))
    add("--n-heads", type=whole(1), help="the heads of a .pth file (default: as in GPT-2's sizes)")
    add("--tokenizer", help="gpt2, bytes or a folder (default: the model's own, else gpt2)")
    add("--edit", type=path, metavar="FILE", help="the edit that the model was trained with")
    add("--allow-missing-edits", action="store_true", help="go on without that edit")


def model_options(args: argparse.Namespace) -> tuple[int | None, str | None, Path | None, bool]:
    """The values of those that follow --model, in the order in which they are passed on."""
    return args.n_heads, args.tokenizer, args.edit, args.allow_missing_edits


def sampling_parser(about: str | None, max_new_tokens: int, temperature: float | None) -> Parser:
    """For a command in which a model writes. With no temperature, that and top-p are its own."""
    parser, is_own = Parser(about), temperature is None
    add_model_options(parser)
    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=whole(0), default=max_new_tokens, help="the most tokens to add")
    text = "higher values give more varied text. 0 always takes the likeliest token"
    text += " (default: 0, unless the model asks for another)" if is_own else ""
    add("--temperature", type=non_negative, default=temperature, help=text)
    add("--top-k", type=whole(1), help="draw from the k likeliest tokens (default: all)")
    text = "draw from the likeliest tokens whose probabilities add up to this"
    add("--top-p", type=fraction, default=None if is_own else 1.0, help=text)
    add("--seed", type=whole(0), default=123, help="the same seed gives the same text")
    add_device_options(parser)
    return parser
