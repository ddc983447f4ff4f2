"""Release 0.1's corpus.py, textfile.py and token_cache.py."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..support.storage import cache_folder
from ..text.corpus import NAMED_TEXTS, Source, builtin_text
from ..text.dataset import open_corpus
from ..text.first_release import (
    FORMAT_VERSION,
    TEXT_SUFFIXES,
    find_sources,
    json_texts,
    looks_like_json_lines,
    read_corpus,
)
from ..text.readers.fields import MAX_RECORD_CHARS as MAX_JSON_LINE
from ..text.readers.textfile import *
from ..text.request import DataRequest
from ..text.token_cache import LARGE_FILE_BYTES, PIECE_CHARS, SAFE_CUT, Corpus, encode_stream
from ..text.tokenizer import Tokenizer
from ..text.tokens import TokenChain


def load_corpus(names: Sequence[str], encoding: str | None, tokenizer: Tokenizer) -> Corpus:
    """Today's reading, with the tokens as one array."""
    corpus = open_corpus(DataRequest(names, encoding), tokenizer)
    if not isinstance(corpus.tokens, TokenChain):
        return corpus
    if len(corpus.tokens.shards) == 1 and corpus.tokens.shards[0].dtype == tokenizer.dtype:
        return replace(corpus, tokens=corpus.tokens.shards[0].map())
    with tempfile.TemporaryFile(dir=cache_folder("joined")) as file:  # the map outlives its name
        file.writelines(block.data for block in corpus.tokens.blocks())
        file.flush()
        return replace(corpus, tokens=np.memmap(file, tokenizer.dtype, mode="r"))
