"""Score a text in consecutive windows: each token but the first is predicted exactly once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data import read_windows
from ..distributed import World
from ..edits.stock import why_edited
from ..instructions import padded
from ..loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS, IGNORED
from ..model import GPTModel
from ..precision import Precision
from ..text.chat.dataset import Record
from ..text.dataset import Tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Score:
    loss: float
    tokens: int
    correct: int
    bytes: int = 0  # of text that those tokens spell

    @property
    def bits_per_byte(self) -> float:
        """Unlike the loss, this compares between tokenizers."""
        return self.loss * self.tokens / self.bytes / math.log(2)

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


def window_starts(token_count: int, context_length: int, max_tokens: int = 0) -> np.ndarray:
    """Every window, or as many evenly spread ones as `max_tokens` allows."""
    starts = np.arange(0, token_count - 1, context_length)
    wanted = max(max_tokens // context_length, 1)
    if max_tokens and wanted < len(starts):
        return starts[np.arange(wanted) * len(starts) // wanted]
    return starts


def evaluate(
    model: GPTModel,
    tokens: Tokens,
    context_length: int,
    precision: Precision,
    world: World,
    batch_size: int = 1,
    max_tokens: int = 0,
    show_bar: bool = False,
    byte_lengths: np.ndarray | None = None,
    between_batches: Callable[[], None] = lambda: None,
) -> Score:
    """All ranks call this with the raw model. Each scores its own batches, perhaps none."""
    starts = window_starts(len(tokens), context_length, max_tokens)
    whole = starts[starts + context_length < len(tokens)]
    firsts = range(0, len(whole), batch_size)
    batches = [(whole[first : first + batch_size], context_length) for first in firsts]
    if len(whole) < len(starts):  # the short last window
        batches.append((starts[-1:], len(tokens) - 1 - int(starts[-1])))
    mine = my_share(batches, world, show_bar, between_batches)
    windows = (read_windows(tokens, *batch) for batch in mine)
    pairs = ((rows[:, :-1], rows[:, 1:]) for rows in windows)
    return _score(model, pairs, precision, world, byte_lengths)


def evaluate_answers(
    model: GPTModel,
    records: Sequence[Record],
    precision: Precision,
    world: World,
    batch_size: int = 1,
    max_tokens: int = 0,
    show_bar: bool = False,
    byte_lengths: np.ndarray | None = None,
    between_batches: Callable[[], None] = lambda: None,
) -> Score:
    """As `evaluate`, over the answers of all records, or of as many as `max_tokens` allows."""
    every = math.ceil(sum(map(len, records)) / max_tokens) if max_tokens else 1
    chosen = sorted(records[::every], key=len)
    batches = [chosen[first : first + batch_size] for first in range(0, len(chosen), batch_size)]
    pairs = map(padded, my_share(batches, world, show_bar, between_batches))
    return _score(model, pairs, precision, world, byte_lengths)


@torch.no_grad()
def _score(
    model: GPTModel, pairs: Iterable, precision: Precision, world: World, sizes: np.ndarray | None
) -> Score:
    loss = torch.zeros((), dtype=torch.float64)
    counts = torch.zeros(3, dtype=torch.int64)  # floats cannot count far: bf16 stops at 256
    body, head = two_halves(model)
    with evaluating(model), precision.autocast():
        for inputs, targets in pairs:
            hidden, counted = body(inputs.to(world.device)), targets != IGNORED
            if not counted.all():
                hidden, targets = hidden[counted.to(world.device)], targets[counted]
            spelt = 0 if sizes is None else int(sizes[targets.numpy()].sum())
            losses, hits = score_tokens(head, hidden, targets.to(world.device))
            loss += losses.cpu().double().sum()
            counts += torch.tensor([len(hits), int(hits.sum()), spelt])
    scored, correct, spelt = world.sum(counts).tolist()
    return Score(world.sum(loss).item() / scored, scored, correct, spelt)


@contextmanager
def evaluating(model: GPTModel) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}  # an edit may have set some
    model.eval()
    try:
        yield
    finally:
        for layer, was_training in modes.items():
            layer.training = was_training


def my_share(
    batches: Sequence[T], world: World, show_bar: bool, between_batches: Callable[[], None]
) -> Iterator[T]:
    """Every rank calls `between_batches` equally often, so that the ranks can vote in it."""
    hidden = None if show_bar and world.is_main else True  # None: unless in a terminal
    for first in tqdm(range(0, len(batches), world.size), "Scoring", disable=hidden):
        between_batches()
        yield from batches[first + world.rank : first + world.rank + 1]


def two_halves(model: GPTModel) -> tuple[Callable, Callable]:
    """From tokens to hidden states, and from those to logits, which can then be made a few at a
    time. An edit may have changed `forward` itself, so an edited model goes through that whole."""
    return (model, lambda logits: logits) if why_edited(model) else (model.hidden, model.logits)


def score_tokens(head: Callable, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's loss, and whether it was the likeliest token. Both are (tokens, 1)."""
    hidden, targets = hidden.flatten(0, -2), targets.reshape(-1, 1)
    chunk = (CPU_CHUNK_TOKENS if hidden.is_cpu else GPU_CHUNK_TOKENS) // 2  # these logits are fp32
    losses, hits = [], []
    for x, y in zip(hidden.split(chunk), targets.split(chunk), strict=True):
        logits = head(x).float()  # (chunk, vocab_size)
        # argmax is slow on a CPU, so run it only where the target is level with the best.
        hit = logits.gather(1, y) == logits.amax(1, keepdim=True)
        level = hit.flatten().nonzero().flatten()
        hit[level] = logits[level].argmax(1, keepdim=True) == y[level]
        hits.append(hit)
        losses.append(-logits.log_softmax(1).gather(1, y))
    return torch.cat(losses), torch.cat(hits)
