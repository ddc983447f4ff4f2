"""Learn a byte-level BPE from the training text, and never from the validation text."""

import json
import os
from collections.abc import Iterator

import numpy as np

from ..support.errors import UserError
from .corpus import builtin_text, find_sources
from .dataset import open_corpus, training_length
from .documents import Tally, read_text
from .request import DataRequest
from .token_files import holds_tokens
from .tokenizer import END_OF_TEXT, MAX_VOCAB_SIZE, Tokenizer

SCANNED_BYTES = 2**26  # the sample is spread over this much of the corpus's start
SAMPLE_BYTES = 2**23
STRETCH_BYTES = 2**14
BOUNDARY = b"\xff"  # never part of UTF-8; one byte, as the end-of-text token is counted


def learn_tokenizer(request: DataRequest, vocab_size: int) -> Tokenizer:
    """`vocab_size` counts the end-of-text token. A short text may not fill it."""
    if not 257 <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(f"--vocab-size must be from 257 to {MAX_VOCAB_SIZE}, not {vocab_size}.")
    text = _first_text(request, min(SCANNED_BYTES, 3 * (request.max_tokens or SCANNED_BYTES)))
    end = len(text)
    if not request.val_data:  # the margin is for the token in which the last tenth begins
        end = max(end - 4 * request.val_tokens, end // 2) if request.val_tokens else end * 9 // 10
        end = max(end - 32, 0)
    # Where training ends depends on the tokenizer. So guess, learn, look, and go back if too far.
    while True:
        tokenizer = _learn(_sample(text[:end]), vocab_size)
        tokens = open_corpus(request, tokenizer).tokens  # cached, for the run that follows
        train = tokens[: min(training_length(tokens, request, tokenizer, True), end)]
        counts = (np.asarray(train[i : i + 2**20]) for i in range(0, len(train), 2**20))
        reached = sum(int(tokenizer.byte_lengths[ids].sum()) for ids in counts)
        if reached >= end:
            return tokenizer
        end = reached * 49 // 50


def _first_text(request: DataRequest, limit: int) -> bytes:
    if not request.data:
        return builtin_text().encode()[:limit]
    sources = find_sources(request.data)[0]
    text = bytearray()
    for source in sources:
        if len(text) <= limit:
            source = source.fetched()
        if not source.fetch and holds_tokens(source):
            raise UserError(
                f"{source.label} holds tokens, and a vocabulary is learnt from text. Give --data "
                "the source text, or leave out --vocab-size and name the --tokenizer that made it."
            )
        for block in read_text(source, request, Tally()) if len(text) <= limit else ():
            text += block.encode(errors="replace").replace(END_OF_TEXT.encode(), BOUNDARY)
            if len(text) > limit:
                break
    return bytes(text[1 : limit + 1])  # no boundary comes before the first document


def _sample(text: bytes) -> Iterator[str]:
    stride = max(STRETCH_BYTES * len(text) // SAMPLE_BYTES, STRETCH_BYTES)
    for start in range(0, len(text), stride):
        for document in text[start : start + STRETCH_BYTES].split(BOUNDARY):
            yield document.decode(errors="ignore")  # a stretch may begin inside a character


def _learn(texts: Iterator[str], vocab_size: int) -> Tokenizer:
    # Once the library has used threads, it prints a warning in every process that is forked.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = ByteLevel(add_prefix_space=False)  # splits words as GPT-2 does
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1,
        min_frequency=2,
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    model = json.loads(learner.to_str())["model"]
    vocab = model["vocab"] | {END_OF_TEXT: len(model["vocab"])}
    return Tokenizer(f"bpe-{len(vocab)}", vocab, [" ".join(pair) for pair in model["merges"]])
