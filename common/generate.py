"""Sample text from a model, one token at a time."""

import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .edits.stock import why_edited
from .model import GPTModel, KVCache
from .precision import Precision
from .support.errors import UserError
from .text.token_cache import encode_stream
from .text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    stop_at_end: bool = False  # at the first of the tokenizer's end tokens, which is not shown


def pick_token(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """logits: (vocab_size,), on the CPU"""
    if not math.isfinite(logits.max()):
        raise UserError("The model's logits are not finite. Try --precision fp32.")
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))  # best first
    probabilities = ((logits.double() - logits[0]) / sampling.temperature).softmax(0)
    before = probabilities.cumsum(0) - probabilities
    probabilities[1:][before[1:] >= sampling.top_p] = 0  # the fewest tokens that reach top_p
    return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])


def generate_tokens(
    model: GPTModel,
    prompt: list[int],
    max_new_tokens: int,
    sampling: Sampling,
    precision: Precision,
    use_cache: bool = True,
) -> Iterator[int]:
    """The model must be in evaluation mode."""
    generator = torch.Generator().manual_seed(sampling.seed)  # training's draws stay untouched
    window, device = model.cfg.context_length, next(model.parameters()).device
    tokens = list(prompt)
    # An edited layer may look at earlier tokens in a way that the cache knows nothing of.
    edited = bool(why_edited(model))
    caches = [KVCache(min(len(prompt) + max_new_tokens, window)) for _ in model.trf_blocks]
    for _ in range(max_new_tokens):
        # Once the window slides, every token's position changes and the cache is out of date.
        cached = use_cache and not edited and len(tokens) <= window
        unseen = tokens[caches[0].length :] if cached else tokens[-window:]
        with torch.no_grad(), precision.autocast():
            in_idx = torch.tensor([unseen], device=device)
            if edited:
                logits = model(in_idx)[0, -1]
            else:  # only the last position needs the output layer
                logits = model.logits(model.hidden(in_idx, caches if cached else None)[:, -1])[0]
        tokens.append(pick_token(logits.float().cpu(), sampling, generator))
        yield tokens[-1]


def generate_text(
    model: GPTModel,
    tokenizer: Tokenizer,
    prompt: str,
    max_new_tokens: int,
    sampling: Sampling,
    precision: Precision,
    use_cache: bool = True,
) -> Iterator[str]:
    """The continuation, piece by piece. An empty prompt starts a new document."""
    start = [token for part in encode_stream([prompt], tokenizer) for token in part.tolist()]
    # A Llama has only ever seen texts that begin with its start token.
    if tokenizer.start_tokens and model.cfg.arch == "llama":
        start = tokenizer.start_tokens + start
    start = start or [tokenizer.end_of_text]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # holds back half a character
    for token in generate_tokens(model, start, max_new_tokens, sampling, precision, use_cache):
        if sampling.stop_at_end and token in tokenizer.end_tokens:
            break
        yield decoder.decode(tokenizer.token_bytes(token))
    yield decoder.decode(b"", final=True)


def generate_answer(
    model: GPTModel,
    tokenizer: Tokenizer,
    prompt: list[int],
    max_new_tokens: int,
    sampling: Sampling,
    precision: Precision,
) -> Iterator[str | None]:
    """The answer, piece by piece, up to its end token. A last None means that it was cut off."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for number, token in enumerate(
        generate_tokens(model, prompt, max_new_tokens, sampling, precision)
    ):
        if token in tokenizer.end_tokens:
            yield decoder.decode(b"", final=True)
            return
        text = decoder.decode(tokenizer.token_bytes(token))
        yield text if number else text.removeprefix(" ")  # that space is the template's
    yield None
