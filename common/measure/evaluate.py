"""Score a text in consecutive windows: each token but the first is predicted exactly once."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from ..data import read_windows
from ..distributed import World
from ..loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from ..model import GPTModel
from ..precision import Precision


@dataclass(frozen=True)
class Score:
    loss: float
    tokens: int
    correct: int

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


@torch.no_grad()
def evaluate(
    model: GPTModel,
    tokens: np.ndarray,
    context_length: int,
    precision: Precision,
    world: World,
    batch_size: int = 1,
    max_tokens: int = 0,
    show_bar: bool = False,
) -> Score:
    """All ranks call this with the raw model. Each scores its own batches, perhaps none."""
    starts = window_starts(len(tokens), context_length, max_tokens)
    whole = starts[starts + context_length < len(tokens)]
    batches = [
        (whole[i : i + batch_size], context_length) for i in range(0, len(whole), batch_size)
    ]
    if len(whole) < len(starts):  # the short last window
        batches.append((starts[-1:], len(tokens) - 1 - int(starts[-1])))
    loss = torch.zeros((), dtype=torch.float64)
    counts = torch.zeros(2, dtype=torch.int64)  # floats cannot count far: bf16 stops at 256
    was_training = model.training
    model.eval()
    hidden = None if show_bar and world.is_main else True  # None: unless in a terminal
    with precision.autocast():
        for batch, length in tqdm(batches[world.rank :: world.size], "Scoring", disable=hidden):
            rows = read_windows(tokens, batch, length).to(world.device)
            losses, hits = _score_rows(model, rows)
            loss += losses.cpu().double().sum()
            counts += torch.tensor([len(hits), int(hits.sum())])
    model.train(was_training)
    scored, correct = world.sum(counts).tolist()
    return Score(world.sum(loss).item() / scored, scored, correct)


def _score_rows(model: GPTModel, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden, targets = model.hidden(rows[:, :-1]).flatten(0, 1), rows[:, 1:].reshape(-1, 1)
    chunk = CPU_CHUNK_TOKENS // 2 if rows.is_cpu else GPU_CHUNK_TOKENS
    losses, hits = [], []
    for x, y in zip(hidden.split(chunk), targets.split(chunk), strict=True):
        logits = model.logits(x).float()  # (chunk, vocab_size)
        # argmax is slow on a CPU, so run it only where the target is level with the best.
        hit = logits.gather(1, y) == logits.amax(1, keepdim=True)
        level = hit.flatten().nonzero().flatten()
        hit[level] = logits[level].argmax(1, keepdim=True) == y[level]
        hits.append(hit)
        losses.append(-logits.log_softmax(1).gather(1, y))
    return torch.cat(losses), torch.cat(hits)
