"""Score a text in consecutive windows: each token but the first is predicted exactly once."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data import read_windows
from ..distributed import World
from ..edits.stock import why_edited
from ..instructions import padded
from ..loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS, IGNORED
from ..model import GPTModel, KVCache
from ..precision import Precision
from ..text.chat.dataset import Record
from ..text.dataset import Tokens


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
    tokens: Tokens | list[Record],
    context_length: int,
    precision: Precision,
    world: World,
    batch_size: int = 1,
    max_tokens: int = 0,
    show_bar: bool = False,
    byte_lengths: np.ndarray | None = None,
    between_batches: Callable[[], None] = lambda: None,
) -> Score:
    """Of a text, or of the answers in records. All ranks call this with the raw model, and each
    scores its own batches, perhaps none."""
    batches = list(_batches(tokens, context_length, batch_size, max_tokens))
    loss = torch.zeros((), dtype=torch.float64)
    counts = torch.zeros(3, dtype=torch.int64)  # floats cannot count far: bf16 stops at 256
    with scoring(model, precision) as score:
        for read in my_share(batches, world, show_bar, between_batches):
            inputs, targets = read()
            losses, hits = score(inputs.to(world.device), targets)
            counted = targets[targets != IGNORED].numpy()
            spelt = 0 if byte_lengths is None else int(byte_lengths[counted].sum())
            loss += losses.cpu().double().sum()
            counts += torch.tensor([len(hits), int(hits.sum()), spelt])
    scored, correct, spelt = world.sum(counts).tolist()
    return Score(world.sum(loss).item() / scored, scored, correct, spelt)


def _batches(text: Tokens | list[Record], length: int, size: int, most: int) -> Iterator[Callable]:
    """For each batch, the function that reads its inputs and targets."""
    if isinstance(text, list):
        every = math.ceil(sum(map(len, text)) / most) if most else 1
        records = sorted(text[::every], key=len)
        yield from (partial(padded, records[i : i + size]) for i in range(0, len(records), size))
        return

    def read(starts: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = read_windows(text, starts, min(length, len(text) - 1 - int(starts[0])))
        return rows[:, :-1], rows[:, 1:]

    starts = window_starts(len(text), length, most)
    whole = starts[starts + length < len(text)]
    yield from (partial(read, whole[i : i + size]) for i in range(0, len(whole), size))
    if len(whole) < len(starts):  # the short last window
        yield partial(read, starts[-1:])


def my_share(batches: list, world: World, show_bar: bool, between_batches: Callable) -> Iterator:
    """Every rank calls `between_batches` equally often, so that the ranks can vote in it."""
    hidden = None if show_bar and world.is_main else True  # None: unless in a terminal
    for first in tqdm(range(0, len(batches), world.size), "Scoring", disable=hidden):
        between_batches()
        yield from batches[first + world.rank : first + world.rank + 1]


@contextmanager
def scoring(model: GPTModel, precision: Precision) -> Iterator[Callable]:
    """Gives a function from inputs and targets to `score_tokens` of the targets that count.

    Logits are made a few at a time. But an edit may have changed `forward` itself, so an edited
    model goes through that whole, and takes no caches.
    """
    body, head = (model, lambda x: x) if why_edited(model) else (model.hidden, model.logits)

    def score(inputs: Tensor, targets: Tensor, caches: list[KVCache] | None = None) -> tuple:
        hidden, counted = body(inputs, caches) if caches else body(inputs), targets != IGNORED
        if not counted.all():
            hidden, targets = hidden[counted.to(inputs.device)], targets[counted]
        return score_tokens(head, hidden, targets.to(inputs.device))

    modes = {layer: layer.training for layer in model.modules()}  # an edit may have set some
    model.eval()
    try:
        with torch.no_grad(), precision.autocast():
            yield score
    finally:
        for layer, was_training in modes.items():
            layer.training = was_training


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
