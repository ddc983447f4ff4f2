"""A tokenizer, run by tiktoken where that gives the right ids, and else by the tokenizers library.

A literal <|endoftext|> is the end-of-text token, in training text and in prompts alike, whatever
the tokenizer itself calls that token.
"""

import copy
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import tiktoken

from ..support.errors import UserError, explained, one_line, quoted
from ..support.storage import checksum
from . import tokenizer_json as spec
from .hub import Fetch, file_in, hub_file
from .tokenizer_json import END_OF_TEXT as END_OF_TEXT

MAX_VOCAB_SIZE = 2**20  # of a tokenizer that --vocab-size makes
GPT2_REPO = "openai-community/gpt2"
GPT2_FINGERPRINT = "e35a33a0b2250c93"
OFFLINE_ROUTES = (
    "Without a network, use --tokenizer bytes, or --tokenizer FOLDER with GPT-2's vocab.json "
    "and merges.txt in it. HF_ENDPOINT selects a mirror."
)
USUAL_END_TOKENS = ("</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]", END_OF_TEXT)
BPE_FILES = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))  # the Hub's, OpenAI's
ROLES = ("bos", "eos", "pad")


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Tokenizer:
    """With only `vocab` and `merges`, it is a byte-level BPE that cuts words as GPT-2 does.

    The other arguments are the contents of tokenizer.json, of tokenizer_config.json (with the chat
    template), and of generation_config.json. They are kept so that an export can give them back.
    """

    def __init__(
        self,
        name: str,
        vocab: dict[str, int],
        merges: list[str],
        definition: dict | None = None,
        config: dict | None = None,
        generation: dict | None = None,
    ) -> None:
        self.name, self.vocab, self.merges = name, vocab, merges
        self.definition = definition or spec.bpe_definition(vocab, merges)
        self.config, self.generation = config or {}, generation or {}
        self.extras = {"definition": definition, "config": config, "generation": generation}
        self.vocab_size = max(vocab.values()) + 1
        self.dtype = token_dtype(self.vocab_size)
        self.spellings = {token: spelling for spelling, token in vocab.items()}
        self.ids_only = self.config.get("ids_only", False)  # it stands for no text
        # Added tokens are matched whole. A word that a user has added is one, but is not special.
        added = self.definition.get("added_tokens", [])
        self.added = {token["content"]: vocab[token["content"]] for token in added}
        self.special = {t["content"]: vocab[t["content"]] for t in added if t["special"]}
        ends = _end_tokens(vocab, self.definition, self.config, self.generation)
        self.end_of_text = ends[0]  # it goes between documents
        self.end_tokens = set(ends)  # any of these ends a sample
        self._opening: list[int] = []  # it follows each end-of-text token: see for_documents

        self._to_latin1 = {ord(letter): byte for byte, letter in spec.byte_spellings().items()}
        self._library, rules = None, []
        if definition and not spec.suits_tiktoken(definition, vocab):
            self._library = spec.library_tokenizer(definition)
            rules = [json.dumps(definition, sort_keys=True), str(self.end_of_text)]
        else:
            splitting = spec.splitting_of(self.definition) or "gpt-2"
            rules = [] if splitting == "gpt-2" else [splitting]
            ranks = {self._bytes_of(s): token for s, token in vocab.items() if s not in self.added}
            pattern = spec.PATTERNS[splitting]
            self._encoding = tiktoken.Encoding(
                name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=self.added
            )
        identity = "\n".join([*sorted(vocab, key=vocab.__getitem__), *rules])
        self.fingerprint = checksum(identity)[:16]

    def encode(self, text: str) -> np.ndarray:
        """The tokens as uint16, or as uint32 for a vocabulary of over 65,536."""
        # JSON can spell half of a surrogate pair, which becomes U+FFFD here.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if not self._library:
            return self._encoding.encode_to_numpy(text, allowed_special="all").astype(self.dtype)
        documents = text.split(END_OF_TEXT)
        tokens: list[int] = []
        for document in self._library.encode_batch_fast(documents, add_special_tokens=False):
            tokens += [self.end_of_text, *self._opening, *document.ids]
        return np.array(tokens[1 + len(self._opening) :], self.dtype)

    @cached_property
    def for_documents(self) -> "Tokenizer":
        """One that parts documents as a Llama knows them: each begins with the start token, and
        ends with the end of a text, not with a chat's end of a turn."""
        if self.start_tokens in ([], [self.end_of_text]):
            return self
        result = copy.copy(self)
        result._library = self._library or spec.library_tokenizer(self.definition)
        result.end_of_text = self.special.get("<|end_of_text|>", self.end_of_text)
        result._opening, result.fingerprint = self.start_tokens, f"{self.fingerprint} opened"
        return result

    def encode_chat(self, text: str) -> np.ndarray:
        """As transformers encodes a rendered template: only this tokenizer's tokens are special."""
        if self._library and END_OF_TEXT in text:
            whole = text.encode(errors="replace").decode()
            return np.array(self._library.encode(whole, add_special_tokens=False).ids, self.dtype)
        return self.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Part of a character becomes U+FFFD."""
        tokens = [int(token) for token in ids]
        if self._library:
            return self._library.decode(tokens, skip_special_tokens=False)
        return self._encoding.decode(tokens)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text."""
        spelling = self.spellings.get(token, "")
        if spelling in self.added:
            return spelling.encode()
        if (self.definition.get("decoder") or {}).get("type") == "ByteLevel" or not self._library:
            return self._bytes_of(spelling)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        # A decoder drops the space before a text's first word, so decode the token as a second.
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """Of each token. A special token counts as one byte, and so does a bare id."""
        lengths = np.ones(self.vocab_size, np.int64)
        for spelling, token in self.vocab.items():
            if spelling not in self.special and not self.ids_only:
                lengths[token] = len(self.token_bytes(token))
        return lengths

    @cached_property
    def start_tokens(self) -> list[int]:
        """What its own library puts before every text, such as Llama's <|begin_of_text|>."""
        if "TemplateProcessing" not in str(self.definition.get("post_processor")):
            return []
        sample = spec.library_tokenizer(self.definition).encode("a")
        return sample.ids[: [*sample.special_tokens_mask, 0].index(0)]

    def named_tokens(self) -> dict[str, str]:
        """Under the names by which a chat template refers to them, such as eos_token."""
        named = {f"{role}_token": _named_token(self.config, role) for role in (*ROLES, "unk")}
        return {name: spelling for name, spelling in named.items() if spelling}

    def role_id(self, role: str) -> int:
        """The token that begins a text ("bos") or that ends one ("eos")."""
        listed = np.ravel(self.generation.get(f"{role}_token_id", self.end_of_text))
        return self.vocab.get(_named_token(self.config, role), int(listed[0]))

    def _bytes_of(self, spelling: str) -> bytes:
        return spelling.translate(self._to_latin1).encode("latin-1", "replace")


def _named_token(config: dict, role: str) -> str:
    token = config.get(f"{role}_token") or ""
    return token["content"] if isinstance(token, dict) else token


def _end_tokens(vocab: dict, definition: dict, config: dict, generation: dict) -> list[int]:
    added = {token["content"] for token in definition.get("added_tokens", [])}
    names = [*added & {END_OF_TEXT}, _named_token(config, "eos")]
    named = [vocab[name] for name in names if name and name in vocab]
    listed = np.ravel(generation.get("eos_token_id", [])).tolist()
    return named + listed or [vocab[name] for name in USUAL_END_TOKENS if name in vocab][:1]


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        vocab = {character: byte for byte, character in spec.byte_spellings().items()}
        return Tokenizer("bytes", {**vocab, END_OF_TEXT: 256}, [])
    if name == "gpt2":
        return _gpt2(*(hub_file(GPT2_REPO, file, OFFLINE_ROUTES) for file in BPE_FILES[0]))
    path = Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path's raises for ~nobody)
    folder = path.parent if path.name == "tokenizer.json" else path
    if tokenizer := find_tokenizer(str(folder), partial(file_in, folder)):
        return tokenizer
    raise UserError(
        f"--tokenizer {quoted(name)} is not gpt2, bytes, or a folder with tokenizer.json or "
        "with vocab.json and merges.txt."
    )


@cache
def _gpt2(vocab_file: Path | None, merges_file: Path | None) -> Tokenizer:
    tokenizer = find_tokenizer("gpt2", {"vocab.json": vocab_file, "merges.txt": merges_file}.get)
    if tokenizer is None or tokenizer.fingerprint != GPT2_FINGERPRINT:
        raise UserError(f"{GPT2_REPO} did not give GPT-2's vocabulary. {OFFLINE_ROUTES}")
    return Tokenizer("gpt2", tokenizer.vocab, tokenizer.merges)


def find_tokenizer(name: str, fetch: Fetch) -> Tokenizer | None:
    """From a folder's files, or a Hub model's. None if it has no tokenizer."""
    fault, remedy = f"The tokenizer in {one_line(name)} is damaged", "Fetch its files again."
    with explained(fault, remedy, ValueError, KeyError, TypeError, AttributeError):
        config = _json_file(fetch, "special_tokens_map.json")
        config |= _json_file(fetch, "tokenizer_config.json")
        definition = _json_file(fetch, "tokenizer.json") or _older_definition(fetch, config)
        if not definition:
            return None
        if template := _text_file(fetch, "chat_template.jinja"):
            config["chat_template"] = template
        vocab = _complete(definition, config)
        generation = _generation_settings(fetch, vocab)
        if not _end_tokens(vocab, definition, config, generation):
            vocab[END_OF_TEXT] = max(vocab.values()) + 1
            definition["added_tokens"].append(spec.added_token(END_OF_TEXT, vocab[END_OF_TEXT]))
        return Tokenizer(name, vocab, spec.merges_of(definition), definition, config, generation)


def _older_definition(fetch: Fetch, config: dict) -> dict | None:
    """From a vocabulary and a list of merges."""
    for vocab_name, merges_name in BPE_FILES:
        if (vocab_file := fetch(vocab_name)) and (merges_file := fetch(merges_name)):
            break
    else:
        return None
    lines = merges_file.read_text(encoding="utf-8-sig").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    definition = spec.bpe_definition(json.loads(vocab_file.read_bytes()), merges)
    added = _json_file(fetch, "added_tokens.json")
    declared = {token["content"] for token in config.get("added_tokens_decoder", {}).values()}
    unmade = {token["content"] for token in definition["added_tokens"]} - {*added, *declared}
    made = spec.ordinary_spellings(merges)
    if any(s[:cut] in made and s[cut:] in made for s in unmade for cut in range(1, len(s))):
        raise ValueError("its merges do not match its vocabulary")
    definition["added_tokens"] += [spec.added_token(*pair, special=False) for pair in added.items()]
    return definition


def _complete(definition: dict, config: dict) -> dict[str, int]:
    """Move into the definition what only tokenizer_config.json says. Gives the vocabulary."""
    added = {token["content"]: token for token in definition.get("added_tokens") or []}
    for token, entry in config.pop("added_tokens_decoder", {}).items():
        added[entry["content"]] = spec.added_token(entry["content"], int(token)) | entry
    if not added and END_OF_TEXT in (vocab := definition["model"]["vocab"]):
        added[END_OF_TEXT] = spec.added_token(END_OF_TEXT, vocab[END_OF_TEXT])
    for name in added.keys() & {_named_token(config, role) for role in ROLES}:
        added[name]["special"] = True
    definition["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    splitter = definition.get("pre_tokenizer") or {}
    if config.get("add_prefix_space") and splitter.get("type") == "ByteLevel":
        splitter["add_prefix_space"] = True
    is_llama_2 = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama_2 and "Prepend" in spec.normalizers_of(definition) and not config.get("legacy"):
        # The file puts a space after every special token, and transformers only before the text.
        scheme = "never" if config.get("add_prefix_space") is False else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        definition |= {"normalizer": None, "pre_tokenizer": spaces}
    if "merges" in definition["model"]:
        vocab = definition["model"]["vocab"] | {name: token["id"] for name, token in added.items()}
        if spec.suits_tiktoken(definition, vocab):
            return vocab
    return spec.library_tokenizer(definition).get_vocab()


def _generation_settings(fetch: Fetch, vocab: dict[str, int]) -> dict:
    keys, model = [f"{role}_token_id" for role in ROLES], _json_file(fetch, "config.json")
    settings: dict = {key: model.get(key) for key in keys}
    settings |= _json_file(fetch, "generation_config.json")
    known = set(vocab.values())
    for key in keys:  # transformers writes GPT-2's ids for any vocabulary, unless it is told others
        if not known.issuperset(np.ravel(settings[key]).tolist()):
            del settings[key]
    return settings


def _json_file(fetch: Fetch, name: str) -> dict:
    return json.loads(_text_file(fetch, name) or "{}")


def _text_file(fetch: Fetch, name: str) -> str:
    with suppress(UserError):  # offline, the Hub cannot say that a file is absent
        if file := fetch(name):
            return file.read_text(encoding="utf-8-sig")
    return ""
