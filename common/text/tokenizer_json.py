"""A tokenizer's definition, which is the contents of a tokenizer.json: how to make one for a
byte-level BPE, and how to tell whether tiktoken would give the same ids."""

import json
import os
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from tiktoken_ext.openai_public import r50k_pat_str

END_OF_TEXT = "<|endoftext|>"

# Before any merging, a pattern cuts the text into words. These have llama.cpp's names for them.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "gpt-2": r50k_pat_str,
    "llama-bpe": _CONTRACTION + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES,
    "qwen2": _CONTRACTION + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,
    # Only this one keeps combining marks (\p{M}), such as Hindi's vowel signs, inside a word.
    "qwen35": _CONTRACTION + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,
}
ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip")


def library_tokenizer(definition: dict) -> Any:
    """The tokenizers library's own tokenizer, set to encode whole texts, the same way each time."""
    # Once the library has used threads, it prints a warning in every process that is forked.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import tokenizers

    plain = {"truncation": None, "padding": None, "model": definition["model"] | {"dropout": None}}
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(definition | plain))
    except Exception as error:  # the library has no exception class of its own
        raise ValueError(error) from None


def bpe_definition(vocab: dict[str, int], merges: list[str], splitting: str = "gpt-2") -> dict:
    """A token that no merge makes is taken to be a special token."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    splitter: dict = byte_level | {"use_regex": True}
    if splitting != "gpt-2":
        pattern = {"Regex": PATTERNS[splitting]}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
    special = sorted(vocab.keys() - ordinary_spellings(merges), key=vocab.__getitem__)
    return {
        "version": "1.0",
        "added_tokens": [added_token(name, vocab[name]) for name in special],
        "pre_tokenizer": splitter,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def added_token(content: str, token: int, special: bool = True) -> dict:
    options = dict.fromkeys(ADDED_TOKEN_OPTIONS, False)
    return {"id": token, "content": content, "special": special, "normalized": False, **options}


def merges_of(definition: dict) -> list[str]:
    pairs = definition["model"].get("merges", [])
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]


def splitting_of(definition: dict) -> str | None:
    """llama.cpp's name for the way that a byte-level BPE cuts words, if we know one."""
    model, splitter = definition["model"], definition.get("pre_tokenizer") or {}
    *first, last = splitter.get("pretokenizers") or [splitter]
    is_plain_bpe = "merges" in model and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    if not is_plain_bpe or last.get("type") != "ByteLevel" or last.get("add_prefix_space"):
        return None
    if last.get("use_regex", True):
        if first == [{"type": "Digits", "individual_digits": True}]:
            return "smollm"
        return None if first else "gpt-2"
    if len(first) != 1 or first[0].get("behavior") != "Isolated":
        return None
    names = {pattern: name for name, pattern in PATTERNS.items()}
    return names.get(first[0].get("pattern", {}).get("Regex"))


def normalizers_of(definition: dict) -> set[str]:
    normalizer = definition.get("normalizer") or {"normalizers": []}
    return {step["type"] for step in normalizer.get("normalizers", [normalizer])}


def suits_tiktoken(definition: dict, vocab: dict[str, int]) -> bool:
    """tiktoken is several times as fast as the tokenizers library, but knows fewer rules."""
    if splitting_of(definition) not in ("gpt-2", "qwen35") or normalizers_of(definition):
        return False
    merges, added = merges_of(definition), definition.get("added_tokens", [])
    ordinary = ordinary_spellings(merges)
    whole = {token["content"] for token in added}
    made = [vocab.get(merge.replace(" ", ""), -1) for merge in merges]
    return (
        sorted(vocab.values()) == list(range(len(vocab)))
        and END_OF_TEXT in whole
        and vocab.keys() == ordinary | whole
        and ordinary.isdisjoint(whole)
        and made == sorted(made)  # tiktoken merges in the order of the ids
        and not any(b.startswith(a) for a, b in pairwise(sorted(whole)))
        and not any(token.get(option) for token in added for option in ADDED_TOKEN_OPTIONS)
    )


def ordinary_spellings(merges: Iterable[str]) -> set[str]:
    return {*byte_spellings().values(), *(merge.replace(" ", "") for merge in merges)}


def byte_spellings() -> dict[int, str]:
    """GPT-2's files spell printable bytes as themselves, and the others from U+0100 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {b: chr(b) for b in printable} | {b: chr(256 + i) for i, b in enumerate(others)}
