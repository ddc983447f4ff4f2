"""Which data to read, and the flags that say so. Only the standard library, so --help is quick."""

import argparse
import codecs
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

# Python counts these as text encodings, but they spell host names and string literals.
NOT_FOR_FILES = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined")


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
    several: dict = {"nargs": "+", "action": "extend"}
    add(
        "--data",
        **several,
        metavar="PATH",
        help="files of text, records or tokens; folders; patterns; URLs; "
        "hf://datasets/OWNER/NAME/GLOB; middlemarch, the-verdict or tinyshakespeare "
        "(default: Python's language reference)",
    )
    if records:
        add(
            "--instructions",
            **several,
            metavar="PATH",
            help="in place of --data: records of instructions or conversations, of which only "
            "the answers count",
        )
        add_record_options(add)
    add(
        "--encoding",
        type=text_encoding,
        help="the text encoding of files with no byte-order mark (default: utf-8)",
    )
    add(
        "--text-field",
        **several,
        metavar="NAME",
        help="each record's field or column; several are joined (default: the obvious one)",
    )
    add("--max-tokens", type=token_count, metavar="N", help="read only the first N tokens")
    if validation:
        add(
            "--val-data",
            **several,
            metavar="PATH",
            help="validate on these files, and train on all of --data",
        )
        add(
            "--val-tokens",
            type=token_count,
            metavar="N",
            help="validate on the last N tokens, or --val-data's first N (default: the last tenth)",
        )


def add_record_options(add: Callable[..., object]) -> None:
    """`add` is the add_argument of a parser or of a group."""
    usual = "(default: the one that the model was tuned with, or a usual name)"
    add(
        "--prompt-field",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"the field or column that holds a record's prompt; several are joined {usual}",
    )
    add("--answer-field", metavar="NAME", help=f"the one that holds its answer {usual}")
    add(
        "--system",
        metavar="TEXT",
        help="the system message of each conversation that has none of its own (default: the one "
        "that the model was tuned with)",
    )


def text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # refuses codecs such as "hex" too
        if codecs.lookup(name).name not in NOT_FOR_FILES:
            return codecs.lookup(name).name
    except (LookupError, ValueError):
        pass
    raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding; try cp1252")


def token_count(text: str) -> int:
    try:
        count = float(text.replace(",", "") if text[-4:-3] == "," else text)  # 1e9 or 10,000
    except ValueError:
        count = 0.0
    if not (count.is_integer() and 2 <= count <= 2**53):
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 2, not {text!r}")
    return int(count)
