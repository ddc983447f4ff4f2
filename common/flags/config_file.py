"""Flags as a TOML file: `steps = 100` is `--steps 100`."""

import difflib
import json
import sys
from argparse import ArgumentParser
from collections.abc import Mapping
from pathlib import Path

from ..support.errors import UserError, explained
from .arguments import path

EARLIER_MODERN_RECIPE = {"share-spelling": False, "average-weights": False, "soften": 1}
EARLIER_MODERN_RECIPE |= {"teach-copying": False}
RECIPE_FOLDER = Path(__file__).resolve().parents[2] / "recipes"


def read_config(name: str, parser: ArgumentParser) -> list[str]:
    """The file as a command line. A shipped recipe may be given by its name alone."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    shipped = {file.stem: file for file in sorted(RECIPE_FOLDER.glob("*.toml"))}
    file = path(name)
    if not file.is_file():
        stem = name.removeprefix("recipes/").removesuffix(".toml")
        if stem not in shipped:
            raise UserError(f"--config {name}: no such file. Give one, or {' or '.join(shipped)}.")
        file = shipped[stem]
    raw = file.read_bytes()
    utf16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")  # as PowerShell writes files
    remedy = 'Write lines like preset = "tiny", in UTF-8, and put a Windows path in single quotes.'
    with explained(f"{name} is not valid TOML", remedy, ValueError):
        values = tomllib.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    try:
        if "config" in values:
            raise UserError("one file cannot name another. Copy its lines in.")
        if raw.startswith(b"# Format ") and values.get("recipe") == "modern":
            values = EARLIER_MODERN_RECIPE | values  # a run's own file, which is to repeat that run
        words = as_words(values, parser)
        parser.parse_args(words)
    except UserError as error:
        raise UserError(f"In {name}: {error}") from None
    return words


def as_words(values: Mapping[str, object], parser: ArgumentParser) -> list[str]:
    """From a file's keys, or a function's keywords. Dashes and underscores are alike."""
    actions = {s: a for s, a in parser._option_string_actions.items() if "--help" not in s}
    words = []
    for key, value in values.items():
        name = key.replace("_", "-")
        action = actions.get(f"--{name}")
        if isinstance(value, dict):
            raise UserError(f"[{key}] is a section, and there are none. Delete that line.")
        if action is None:
            [nearest] = difflib.get_close_matches(name, [s[2:] for s in actions], 1, 0)
            nearest = nearest.replace("-", "_") if "-" not in key else nearest
            raise UserError(f"{key} is not a setting here. The nearest is {nearest}.")
        items = list(value) if isinstance(value, list | tuple) else [value]
        if value is None:
            continue
        if not items:
            raise UserError(f"{key} is an empty list. Give it a value, or leave it out.")
        if (action.nargs == 0) != isinstance(value, bool) or (len(items) > 1 and not action.nargs):
            wanted = "true or false" if action.nargs == 0 else "a number or a text"
            raise UserError(f"{key} takes {wanted}, not {value!r}.")
        if action.nargs != 0:
            # 1e9 is a whole number too. With `=`, a value may begin with a dash.
            plain = [int(v) if isinstance(v, float) and v.is_integer() else v for v in items]
            words += [f"--{name}={item}" for item in plain]
        elif value:
            words.append(f"--{name}")
        else:
            words += [s for s in action.option_strings if s != f"--{name}"]  # its --no- form
    return words


def as_toml(values: Mapping[str, object]) -> str:
    lines = [
        f"{name.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in values.items()
        if value is not None and value not in ([], ())
    ]
    return "".join(lines).encode(errors="replace").decode()
