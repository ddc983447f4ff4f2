"""Release 0.1's corpus.py, download.py, textfile.py and token_cache.py."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..support.errors import UserError
from ..support.storage import cache_folder
from ..text.corpus import NAMED_TEXTS, Source, builtin_text
from ..text.corpus import find_sources as _find_sources
from ..text.dataset import Corpus, open_corpus
from ..text.documents import GUTENBERG_MARKER, without_gutenberg
from ..text.hub import Fetch, file_in, hub_file
from ..text.readers.fields import MAX_RECORD_CHARS as MAX_JSON_LINE
from ..text.readers.json_records import json_records, looks_like_json_lines
from ..text.readers.textfile import BINARY_FORMATS, BLOCK_BYTES, BOMS, read_blocks
from ..text.request import DataRequest
from ..text.token_cache import LARGE_FILE_BYTES, PIECE_CHARS, SAFE_CUT, encode_stream, read_corpus
from ..text.tokenizer import Tokenizer
from ..text.tokens import TokenChain

FORMAT_VERSION = 1
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson")


def find_sources(names: Sequence[str]) -> tuple[list[Source], list[str]]:
    return _find_sources(names, reader=1)


def json_texts(blocks: Iterable[str], label: str) -> Iterator[str]:
    for number, record in enumerate(json_records(filter(None, blocks), label), start=1):
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise UserError(f'{label}, record {number}, has no string in a "text" field. Add one.')
        yield record["text"].replace("\r\n", "\n").replace("\r", "\n")


def load_corpus(names: Sequence[str], encoding: str | None, tokenizer: Tokenizer) -> Corpus:
    """Today's reading, with the tokens as one array."""
    corpus = open_corpus(DataRequest(names, encoding), tokenizer)
    if not isinstance(corpus.tokens, TokenChain):
        return corpus
    if len(corpus.tokens.shards) == 1 and corpus.tokens.shards[0].dtype == tokenizer.dtype:
        return replace(corpus, tokens=corpus.tokens.shards[0].map())
    with tempfile.TemporaryFile(dir=cache_folder("joined")) as file:  # the map outlives its name
        for start in range(0, len(corpus.tokens), 2**22):
            file.write(np.asarray(corpus.tokens[start : start + 2**22]).data)
        file.flush()
        return replace(corpus, tokens=np.memmap(file, tokenizer.dtype, mode="r"))
