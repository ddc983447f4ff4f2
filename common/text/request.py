"""Which data to read, and the flags that say so. Only the standard library, so --help is quick."""

import argparse
import codecs
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial

# Python counts these as text encodings, but they spell host names and string literals.
NOT_FOR_FILES = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined")
FIELDS: dict = {"nargs": "+", "action": "extend", "metavar": "NAME"}


@dataclass(frozen=True)
class DataRequest:
    data: Sequence[str] = ()
    encoding: str | None = None
    text_field: Sequence[str] = ()
    val_data: Sequence[str] = ()
    val_tokens: int | None = None
    max_tokens: int | None = None
    reader: int = 5  # the version of the reading rules; a resumed run keeps those that it had
    instructions: Sequence[str] = ()  # in place of `data`
    prompt_field: Sequence[str] = ()
    answer_field: str | None = None
    system: str | None = None

    def __post_init__(self) -> None:
        for name in ("data", "val_data", "text_field", "instructions", "prompt_field"):
            if isinstance(value := getattr(self, name), str):  # "" is a name, not a missing one
                object.__setattr__(self, name, (value,))

    @classmethod
    def from_flags(cls, namespace: object) -> "DataRequest":
        given = {field.name: getattr(namespace, field.name, None) for field in fields(cls)}
        chosen: dict = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
        return cls(**{name: value for name, value in chosen.items() if value is not None})


def add_data_options(
    parser: argparse.ArgumentParser, validation: bool = True, records: bool = True
) -> None:
    add = parser.add_argument_group("data").add_argument
    add_paths = partial(add, nargs="+", action="extend", metavar="PATH")
    add_count = partial(add, type=token_count, metavar="N")
    add_paths(
        "--data",
        help="files of text, records or tokens; folders; patterns; URLs; "
        "hf://datasets/OWNER/NAME/GLOB; middlemarch, the-verdict or tinyshakespeare "
        "(default: Python's language reference)",
    )
    if records:
        add_paths("--instructions", help="in place of --data: records whose answers alone count")
        add_record_options(add)
    add("--encoding", type=text_encoding, help="of files with no byte-order mark (default: utf-8)")
    add("--text-field", **FIELDS, help="each record's field or column (default: the obvious one)")
    add_count("--max-tokens", help="read only the first N tokens")
    if validation:
        add_paths("--val-data", help="validate on these files, and train on all of --data")
        add_count("--val-tokens", help="validate on the last N tokens, or on --val-data's first N")


def add_record_options(add: Callable[..., object]) -> None:
    """`add` is the add_argument of a parser or of a group."""
    as_tuned = "(default: the one that the model was tuned with)"
    add("--prompt-field", **FIELDS, help=f"the field or column that holds the prompt {as_tuned}")
    add("--answer-field", metavar="NAME", help=f"the one that holds the answer {as_tuned}")
    add("--system", metavar="TEXT", help=f"the system message, where there is none {as_tuned}")


def text_encoding(name: str) -> str:
    with suppress(LookupError, ValueError):
        io.TextIOWrapper(io.BytesIO(), name)  # refuses codecs such as "hex" too
        if codecs.lookup(name).name not in NOT_FOR_FILES:
            return codecs.lookup(name).name
    raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding; try cp1252")


def token_count(text: str) -> int:
    with suppress(ValueError):
        count = float(text.replace(",", "") if text[-4:-3] == "," else text)  # 1e9 or 10,000
        if count.is_integer() and 2 <= count <= 2**53:
            return int(count)
    raise argparse.ArgumentTypeError(f"must be a whole number, at least 2, not {text!r}")
