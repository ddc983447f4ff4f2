"""Learn a byte-level BPE from the training text, and never from the validation text."""

import json
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from ..support.errors import UserError
from .corpus import Source, builtin_text, split_sources
from .dataset import open_corpus, opened_ahead, training_length
from .documents import Tally, read_text
from .request import DataRequest
from .token_files import find_shard
from .tokenizer import END_OF_TEXT, MAX_VOCAB_SIZE, Tokenizer
from .tokenizer_json import bpe_definition, library_tokenizer, merges_of

SCANNED_BYTES = 2**26  # the sample is spread over this much of the corpus's start
SAMPLE_BYTES = 2**23
STRETCH_BYTES = 2**14
BOUNDARY = b"\xff"  # never part of UTF-8; one byte, as the end-of-text token is counted


def learn_tokenizer(request: DataRequest, vocab_size: int) -> Tokenizer:
    """`vocab_size` counts the end-of-text token. A short text may not fill it.

    Data that is token ids already gets a tokenizer that knows only those ids.
    """
    sources = split_sources(request)[0]
    are_ids = bool(sources) and _holds_ids(sources[0].fetched(), request)
    fewest = 2 if are_ids else 257
    if not fewest <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(f"--vocab-size must be {fewest} to {MAX_VOCAB_SIZE}, not {vocab_size}.")
    if are_ids:
        return _ids_tokenizer(vocab_size)
    limit = min(SCANNED_BYTES, 3 * (request.max_tokens or SCANNED_BYTES))
    text = _first_text(sources, request, limit) if sources else builtin_text().encode()[:limit]
    end = len(text)
    if not request.val_data:  # the margin is for the token in which the last tenth begins
        end = max(end - 4 * request.val_tokens, end // 2) if request.val_tokens else end * 9 // 10
        end = max(end - 32, 0)
    # Where training ends depends on the tokenizer. So guess, learn, look, and go back if too far.
    while True:
        tokenizer = _learn(_sample(text[:end]), vocab_size)
        corpus = open_corpus(request, tokenizer)
        tokens, opened_ahead[tokenizer] = corpus.tokens, (request, corpus)
        train = tokens[: min(training_length(tokens, request, tokenizer, True), end)]
        counts = (np.asarray(train[i : i + 2**20]) for i in range(0, len(train), 2**20))
        reached = sum(int(tokenizer.byte_lengths[ids].sum()) for ids in counts)
        if reached >= end:
            return tokenizer
        end = reached * 49 // 50


def _holds_ids(source: Source, request: DataRequest) -> bool:
    first = find_shard(source) or next(read_text(source, request, Tally()), "")
    return not isinstance(first, str)


def _ids_tokenizer(vocab_size: int) -> Tokenizer:
    """Its words are the ids themselves, in decimal. The last one ends a document."""
    vocab, last = {str(token): token for token in range(vocab_size)}, str(vocab_size - 1)
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": last}
    definition = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    config = {"eos_token": last, "ids_only": True}
    return Tokenizer(f"ids-{vocab_size}", vocab, [], definition, config)


def _first_text(sources: list[Source], request: DataRequest, limit: int) -> bytes:
    text = bytearray()
    for source in map(Source.fetched, sources):
        if _holds_ids(source, request):
            raise UserError(
                f"{source.label} holds tokens, and a vocabulary is learnt from text. Give --data "
                "the source text, or leave out --vocab-size and name the --tokenizer that made it."
            )
        for block in read_text(source, request, Tally()):
            text += str(block).encode(errors="replace").replace(END_OF_TEXT.encode(), BOUNDARY)
            if len(text) > limit:
                return bytes(text[1 : limit + 1])  # no boundary comes before the first document
    return bytes(text[1:])


def _sample(text: bytes) -> Iterator[str]:
    stride = max(STRETCH_BYTES * len(text) // SAMPLE_BYTES, STRETCH_BYTES)
    for start in range(0, len(text), stride):
        for document in text[start : start + STRETCH_BYTES].split(BOUNDARY):
            yield document.decode(errors="ignore")  # a stretch may begin inside a character


def _learn(sample: Iterable[str], vocab_size: int) -> Tokenizer:
    from tokenizers.pre_tokenizers import ByteLevel
    from tokenizers.trainers import BpeTrainer

    # GPT-2 ends a word at every combining mark, which would shatter Hindi, Tamil or Thai.
    texts = list(sample)
    has_marks = any(unicodedata.category(c).startswith("M") for c in set().union(*texts))
    splitting = "qwen35" if has_marks else "gpt-2"
    learner = library_tokenizer(bpe_definition({}, [], splitting))
    trainer = BpeTrainer(
        vocab_size=vocab_size - 1,
        min_frequency=2,
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    learnt = json.loads(learner.to_str())
    vocab, merges = learnt["model"]["vocab"], merges_of(learnt)
    vocab[END_OF_TEXT] = len(vocab)
    definition = bpe_definition(vocab, merges, splitting) if has_marks else None
    return Tokenizer(f"bpe-{len(vocab)}", vocab, merges, definition)
