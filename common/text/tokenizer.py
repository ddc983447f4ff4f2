"""GPT-2's tokenizer, a plain byte tokenizer, or one from a folder, all run by tiktoken.

A literal <|endoftext|> is the end-of-text token, in training text and in prompts alike.
"""

import hashlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from ..support.errors import UserError, first_line
from .download import Fetch, file_in, hub_file

END_OF_TEXT = "<|endoftext|>"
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
        ranks = {
            spelling.translate(to_latin1).encode("latin-1"): token
            for spelling, token in vocab.items()
            if spelling != END_OF_TEXT
        }
        self._encoding = tiktoken.Encoding(
            name,
            pat_str=r50k_pat_str,
            mergeable_ranks=ranks,
            special_tokens={END_OF_TEXT: self.end_of_text},
        )

    def encode(self, text: str) -> np.ndarray:
        """The tokens as uint16."""
        try:
            tokens = self._encoding.encode_to_numpy(text, allowed_special="all")
        except UnicodeEncodeError:  # JSON can spell half of a surrogate pair: it becomes U+FFFD
            return self.encode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        return tokens.astype("<u2")

    def token_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token)


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        vocab = {character: byte for byte, character in _byte_spellings().items()}
        return Tokenizer("bytes", {**vocab, END_OF_TEXT: 256}, [])
    if name == "gpt2":
        tokenizer = find_tokenizer(name, partial(hub_file, GPT2_REPO, remedy=OFFLINE_ROUTES))
        if tokenizer is None or tokenizer.fingerprint != GPT2_FINGERPRINT:
            raise UserError(f"{GPT2_REPO} did not give GPT-2's vocabulary. {OFFLINE_ROUTES}")
        return tokenizer
    folder = Path(name).expanduser().resolve()
    tokenizer = find_tokenizer(str(folder), partial(file_in, folder))
    if tokenizer is None:
        raise UserError(
            f"--tokenizer {name} is not gpt2, bytes or a folder with vocab.json and merges.txt."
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
            return _read_tokenizer(name, vocab_file, merges_file)
    return None


def _read_tokenizer(name: str, vocab_file: Path, merges_file: Path) -> Tokenizer:
    try:
        vocab = json.loads(vocab_file.read_bytes())
        if merges_file == vocab_file:
            added = {token["content"]: token["id"] for token in vocab.get("added_tokens", [])}
            merges = [m if isinstance(m, str) else " ".join(m) for m in vocab["model"]["merges"]]
            vocab = vocab["model"]["vocab"] | added
        else:
            lines = merges_file.read_text(encoding="utf-8-sig").splitlines()
            merges = [line for line in lines if line and not line.startswith("#version")]
        _check(vocab, merges)
        return Tokenizer(name, vocab, merges)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"The tokenizer in {name} is damaged or not of GPT-2's kind ({first_line(error)}). "
            "Use --tokenizer gpt2, bytes, or a folder with a byte-level BPE's files."
        ) from None


def _check(vocab: dict[str, int], merges: list[str]) -> None:
    if sorted(vocab.values()) != list(range(len(vocab))) or len(vocab) > 2**16:
        raise ValueError("its ids must count up from 0, to at most 65,535")
    if not {END_OF_TEXT, *_byte_spellings().values()} <= vocab.keys():
        raise ValueError(f"it needs a token for each byte and for {END_OF_TEXT}")
    # tiktoken merges in the order of the ids, so the two files must tell the same story.
    made = [vocab[merge.replace(" ", "")] for merge in merges]
    if made != sorted(made) or len(made) != len(vocab) - 257:
        raise ValueError("its merges do not match its vocabulary")


def _byte_spellings() -> dict[int, str]:
    """GPT-2's files spell printable bytes as themselves, and the others from U+0100 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {b: chr(b) for b in printable} | {b: chr(256 + i) for i, b in enumerate(others)}
