"""Release 0.1's token cache, one file for a whole corpus, which its runs resume from."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...text.dataset import open_corpus
from ...text.request import DataRequest
from ...text.token_cache import LARGE_FILE_BYTES as LARGE_FILE_BYTES
from ...text.token_cache import PIECE_CHARS as PIECE_CHARS
from ...text.token_cache import SAFE_CUT as SAFE_CUT
from ...text.token_cache import Corpus as Corpus
from ...text.token_cache import content_hash, sound_record, tokenising_bar, write_tokens
from ...text.token_cache import encode_stream as encode_stream
from ...text.tokenizer import Tokenizer
from ...text.tokens import TokenChain
from ...text.wording import some_of
from ..errors import UserError
from ..storage import cache_folder, cache_lock, write_text
from .corpus import find_sources, read_corpus

FORMAT_VERSION = 1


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


def first_release_corpus(request: DataRequest, tokenizer: Tokenizer) -> Corpus:
    sources, notes = find_sources(request.data)
    label = some_of(request.data, 3 if len(request.data) <= 3 else 1)
    hashes = {source: content_hash(source.path, source.label) for source in sources}
    contents = [(hashes[source], source.path.suffixes[-2:]) for source in sources]
    key = hashlib.sha256(repr((tokenizer.fingerprint, request.encoding, contents)).encode())
    path = cache_folder(f"tokens-v{FORMAT_VERSION}") / f"{key.hexdigest()[:32]}.bin"
    if record := sound_record(path):
        notes.append("tokens reused from the cache")
    else:
        size = sum(source.path.stat().st_size for source in sources)
        with cache_lock(path), tokenising_bar(size) as bar:
            if not (record := sound_record(path)):
                dropped: list[int] = []
                text = read_corpus(sources, request.encoding, bar.update, dropped.append)
                record = write_tokens(path, text, tokenizer, hashes, enough=2**62)
                record |= {"format_version": FORMAT_VERSION, "dropped": sum(dropped)}
                write_text(path.with_suffix(".json"), json.dumps(record))
    if not record["tokens"]:
        raise UserError(f"{label} is empty: it holds no text. Give --data something else.")
    if record["dropped"]:
        notes.append(
            f"dropped Project Gutenberg's header and licence ({record['dropped']:,} characters)"
        )
    tokens = np.memmap(path, tokenizer.dtype, mode="r")[: request.max_tokens]
    return Corpus(tokens, record["sha256"], label, notes)
