"""GPT-2's tokenizer, a plain byte tokenizer, or one from a folder, all run by tiktoken.

A literal <|endoftext|> is the end-of-text token, in training text and in prompts alike.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from ..support.errors import UserError, first_line
from .download import Fetch, file_in
from .hub import hub_file
from .wording import printable, quoted

END_OF_TEXT = "<|endoftext|>"
MAX_VOCAB_SIZE = 2**16  # tokens are stored as uint16
GPT2_REPO = "openai-community/gpt2"
GPT2_FINGERPRINT = "e35a33a0b2250c93"
OFFLINE_ROUTES = (
    "Without a network, use --tokenizer bytes, or --tokenizer FOLDER with GPT-2's vocab.json "
    "and merges.txt in it. HF_ENDPOINT selects a mirror."
)


class Tokenizer:
    def __init__(self, name: str, vocab: dict[str, int], merges: list[str]) -> None:
        self.name, self.vocab, self.merges = name, vocab, merges
        self.vocab_size = len(vocab)
        self.end_of_text = vocab[END_OF_TEXT]
        spellings = sorted(vocab, key=vocab.__getitem__)
        self.fingerprint = hashlib.sha256("\n".join(spellings).encode()).hexdigest()[:16]
        to_latin1 = {ord(character): byte for byte, character in _byte_spellings().items()}
        ordinary = _ordinary_spellings(merges)
        # A token that no merge makes was added, and is matched whole.
        self.special = {name: token for name, token in vocab.items() if name not in ordinary}
        ranks = {
            spelling.translate(to_latin1).encode("latin-1"): token
            for spelling, token in vocab.items()
            if spelling in ordinary
        }
        self.byte_lengths = np.array([1 if s in self.special else len(s) for s in spellings])
        self._encoding = tiktoken.Encoding(
            name, pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=self.special
        )

    def encode(self, text: str) -> np.ndarray:
        """The tokens as uint16."""
        try:
            tokens = self._encoding.encode_to_numpy(text, allowed_special="all")
        except UnicodeEncodeError:  # JSON can spell half of a surrogate pair: it becomes U+FFFD
            return self.encode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        return tokens.astype("<u2")

    def decode(self, ids: Iterable[int]) -> str:
        """Part of a character becomes U+FFFD."""
        return self._encoding.decode([int(token) for token in ids])

    def token_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token)


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        vocab = {character: byte for byte, character in _byte_spellings().items()}
        return Tokenizer("bytes", {**vocab, END_OF_TEXT: 256}, [])
    if name == "gpt2":
        vocab_file = hub_file(GPT2_REPO, "vocab.json", OFFLINE_ROUTES)
        merges_file = hub_file(GPT2_REPO, "merges.txt", OFFLINE_ROUTES)
        tokenizer = find_tokenizer(name, {"vocab.json": vocab_file, "merges.txt": merges_file}.get)
        if tokenizer is None or tokenizer.fingerprint != GPT2_FINGERPRINT:
            raise UserError(f"{GPT2_REPO} did not give GPT-2's vocabulary. {OFFLINE_ROUTES}")
        return tokenizer
    folder = Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path's raises for ~nobody)
    tokenizer = find_tokenizer(str(folder), partial(file_in, folder))
    if tokenizer is None:
        raise UserError(
            f"--tokenizer {quoted(name)} is not gpt2, bytes, or a folder with tokenizer.json or "
            "with vocab.json and merges.txt."
        )
    return tokenizer


def find_tokenizer(name: str, fetch: Fetch) -> Tokenizer | None:
    """By the Hub's file names, OpenAI's, or the single file that newer transformers writes."""
    for vocab, merges in (
        ("vocab.json", "merges.txt"),
        ("encoder.json", "vocab.bpe"),
        ("tokenizer.json", "tokenizer.json"),
    ):
        if (vocab_file := fetch(vocab)) and (merges_file := fetch(merges)):
            return _read_tokenizer(name, vocab_file, merges_file, fetch)
    return None


def _read_tokenizer(name: str, vocab_file: Path, merges_file: Path, fetch: Fetch) -> Tokenizer:
    def optional(file_name: str) -> dict:
        with suppress(UserError):  # offline, the Hub cannot say that a file is absent
            if file := fetch(file_name):
                return json.loads(file.read_bytes())
        return {}

    try:
        whole, config = optional("tokenizer.json"), optional("tokenizer_config.json")
        listed = config.get("added_tokens_decoder", {}).items()
        added = [*whole.get("added_tokens", []), *(t | {"id": int(i)} for i, t in listed)]
        added += [{"content": t, "id": i} for t, i in optional("added_tokens.json").items()]
        if feature := _unsupported_feature(whole, config, added):
            raise UserError(
                f"The tokenizer in {printable(name)} has {printable(feature)}, so tiktoken would "
                "give other tokens. Only a byte-level BPE of GPT-2's kind is supported: use "
                "another model or --tokenizer, or learn one with --vocab-size."
            )
        if merges_file == vocab_file:
            vocab, pairs = whole["model"]["vocab"], whole["model"]["merges"]
            merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]
        else:
            vocab = json.loads(vocab_file.read_bytes())
            lines = merges_file.read_text(encoding="utf-8-sig").splitlines()
            merges = [line for line in lines if line and not line.startswith("#version")]
        declared = {token["content"]: token["id"] for token in added}
        _check(vocab | declared, merges, set(declared))
        return Tokenizer(name, vocab | declared, merges)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"The tokenizer in {printable(name)} is damaged or not of GPT-2's kind "
            f"({printable(first_line(error))}). Fetch its files again, or use another."
        ) from None


def _unsupported_feature(whole: dict, config: dict, added: list[dict]) -> str | None:
    """Whatever would make the tokenizers library split a text in another way than GPT-2's."""
    model, splitter = whole.get("model", {}), whole.get("pre_tokenizer") or {}
    if len(splitter.get("pretokenizers", ())) == 1:
        splitter = splitter["pretokenizers"][0]
    normalizer = whole.get("normalizer") or {}
    if model.get("type", "BPE") != "BPE":
        return f"a {model['type']} model"
    if normalizer and normalizer.get("normalizers") != []:
        return f"a normalizer ({normalizer['type']})"
    if whole and (splitter.get("type") != "ByteLevel" or not splitter.get("use_regex", True)):
        return f"another pre-tokenizer ({splitter.get('type')})"
    if splitter.get("add_prefix_space") or config.get("add_prefix_space"):
        return "a prefix space (add_prefix_space)"
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.get(option):
            return f"the option {option}"
    for token in added:
        for option in ("lstrip", "rstrip", "single_word"):
            if token.get(option):
                return f"{option} on the added token {token['content']}"
    return None


def _check(vocab: dict[str, int], merges: list[str], declared: set[str]) -> None:
    if sorted(vocab.values()) != list(range(len(vocab))) or len(vocab) > MAX_VOCAB_SIZE:
        raise ValueError("its ids must count up from 0, to at most 65,535")
    if not {END_OF_TEXT, *_byte_spellings().values()} <= vocab.keys():
        raise ValueError(f"it needs a token for each byte and for {END_OF_TEXT}")
    ordinary = _ordinary_spellings(merges)
    special = sorted(vocab.keys() - ordinary)
    # tiktoken merges in the order of the ids, so the two files must tell the same story.
    made = [vocab[merge.replace(" ", "")] for merge in merges]
    lost_its_merge = any(
        name[:cut] in ordinary and name[cut:] in ordinary
        for name in set(special) - declared - {END_OF_TEXT}
        for cut in range(1, len(name))
    )
    if made != sorted(made) or lost_its_merge:
        raise ValueError("its merges do not match its vocabulary")
    overlapping = [a for a, b in pairwise(special) if b.startswith(a)]
    if clashes := overlapping + sorted(declared & ordinary):
        raise ValueError(f"the added token {clashes[0]!r} is part of another token")


def _ordinary_spellings(merges: list[str]) -> set[str]:
    return {*_byte_spellings().values(), *(merge.replace(" ", "") for merge in merges)}


def _byte_spellings() -> dict[int, str]:
    """GPT-2's files spell printable bytes as themselves, and the others from U+0100 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {b: chr(b) for b in printable} | {b: chr(256 + i) for i, b in enumerate(others)}
