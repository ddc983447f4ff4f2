"""Teach a small model to copy a phrase that it has just read, such as a new character's name.

A large model learns that by itself. A small one that rereads a short text learns the names by heart
instead, and then stumbles over a new name however often it recurs. So we build the copying into its
first weights, and plant phrases that only copying can predict. The model stays a stock one.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .config import ModelConfig, RunConfig
from .data import Batch, TrainingData, read_windows
from .distributed import World
from .loss import IGNORED
from .model import GPTModel
from .qwen3 import rope_angles
from .text.dataset import Dataset
from .text.tokenizer import Tokenizer

ROPE_BASE = 100_000.0  # so that over half of a head's features hardly turn within a window
COPYING_HEADS = 2
SHARPNESS = 1.7  # QK-norm's first gain, which lets a head attend to one token alone
LONG_EVERY, PIECES = 5, 4  # One step in five has whole windows. The others have quarters.
RESPELT_SHARE = 0.35  # of the triples that recur in a window
PHRASE_LENGTH, TOKENS_PER_PHRASE = 7, 700
# Without more practice at first, training soon overwrites what the induction heads rely on.
FIRST_STEPS, FIRST_TOKENS_PER_PHRASE = 150, 128


@torch.no_grad()
def wire_induction_heads(model: GPTModel) -> None:
    """To continue "A B ... A" with B, two layers work together (Olsson et al., 2022). The first
    notes at each token which one came before it. In the last, the second A looks for the token that
    has A in its note, which is B, and repeats it. The factors here are untuned. They only let these
    heads outweigh the random weights."""
    cfg, embedding = model.cfg, model.tok_emb.weight
    # Layers talk through the shortcut. Directions in it that are at right angles do not disturb
    # each other, so a set of them, (head_dim, emb_dim), is like a named slot for one message.
    directions = torch.linalg.qr(torch.randn(cfg.emb_dim, cfg.emb_dim)).Q
    identity, note, *spare = directions.split(cfg.head_size)
    # All tokens get one direction in common, from which a head can make the same query for each.
    shared = directions[-1]
    embedding += 0.7 * embedding.norm(dim=1).mean() * shared

    first, last = model.trf_blocks[0].att, model.trf_blocks[-1].att
    query, key = _look_one_token_back(shared, cfg)
    _set_head(first, 0, query, key, reads=identity, writes=note)
    # The query is "which token am I?", and the key is "which token came before me?". They use only
    # the features that RoPE hardly turns, so that the distance between the two does not matter.
    is_slow = (torch.arange(cfg.head_size // 2) >= cfg.head_size * 3 // 16).repeat(2)[:, None]
    for head, slot in enumerate(spare[:COPYING_HEADS]):
        _set_head(last, head, is_slow * identity, is_slow * note, reads=slot, writes=slot)


def _look_one_token_back(shared: Tensor, cfg: ModelConfig) -> tuple[Tensor, Tensor]:
    """The weights of a query and a key. Each key is the query, turned by one position. Once RoPE
    has turned both, a query therefore lines up best with the key just before it."""
    angles = rope_angles(1, 1, cfg.head_size, shared.device, cfg)[0]  # (head_dim / 2,)
    is_fast = torch.arange(len(angles)) < cfg.head_size // 8  # these tell neighbours apart
    query = torch.cat([is_fast, 0 * is_fast])
    key = torch.cat([is_fast * angles.cos(), is_fast * angles.sin()])
    return 2 * query.outer(shared), 2 * key.outer(shared)


def _set_head(
    layer: Any, head: int, query: Tensor, key: Tensor, reads: Tensor, writes: Tensor
) -> None:
    """The head takes one slot of the token that it attends to, and adds that to a slot of its own
    token. All four tensors are (head_dim, emb_dim)."""
    queries, keys, values = layer.qkv.weight.view(3, layer.n_heads, *query.shape)
    queries[head], keys[head], values[head] = query, key, 0.6 * reads
    layer.out_proj.weight.split(len(query), dim=1)[head].copy_(0.3 * writes.T)
    layer.q_norm.weight.fill_(SHARPNESS)
    layer.k_norm.weight.fill_(SHARPNESS)


def repeated_share(tokens: np.ndarray, length: int = 6, within: int = 256) -> float:
    """Of a text's phrases of this length, the share that come again so soon."""
    phrases = _phrase_ids(tokens, length)
    places = phrases.argsort(kind="stable")
    return float(np.mean((np.diff(phrases[places]) == 0) & (np.diff(places) < within)))


def mean_window(context_length: int) -> int:
    """Over all steps. It decides the cost of attention."""
    return (context_length + (LONG_EVERY - 1) * context_length // PIECES) // LONG_EVERY


class CopyingData(TrainingData):
    """Copying pays most in a long window, but attention is cheaper in a short one. So most steps
    cut their tokens into shorter windows. As ever, a batch follows from (seed, step) alone."""

    def __init__(self, dataset: Dataset, cfg: RunConfig, world: World, tokenizer: Tokenizer):
        super().__init__(dataset, cfg, world)
        short = replace(cfg, context_length=cfg.context_length // PIECES)
        self._short_windows = TrainingData(dataset, short, world)
        # A token that starts with a letter, and not with a space, is mostly the rest of a word.
        initials = [tokenizer.token_bytes(token)[:1] for token in range(tokenizer.vocab_size)]
        self._kinds = np.array([(c.islower(), c.isupper()) for c in initials]).T  # (2, vocab_size)

    def micro_batches(self, step: int) -> list[Batch]:
        cfg, world = self.cfg, self.world
        pieces = 1 if step % LONG_EVERY == 1 else PIECES
        length, count = cfg.context_length // pieces, cfg.batch_size * PIECES
        draws = range((step - 1) * count, step * count, PIECES // pieces)
        starts = np.array([self._short_windows._start(draw) for draw in draws])
        starts = starts.clip(max=len(self.train) - length - 1)
        rows = read_windows(self.train, starts, length).numpy()  # (batch_size * pieces, length + 1)

        # Each rank changes the whole batch, so that the number of ranks makes no difference.
        random = np.random.RandomState([cfg.seed, step, 1])
        is_new = self._respell(rows, random)  # no model could predict these, so they do not count
        spacing = FIRST_TOKENS_PER_PHRASE if step <= FIRST_STEPS else TOKENS_PER_PHRASE
        for row in random.randint(len(rows), size=random.poisson(rows.size / spacing)):
            self._plant_phrase(rows[row], is_new[row], random)
        pair = torch.from_numpy(np.stack([rows[:, :-1], np.where(is_new, IGNORED, rows)[:, 1:]]))
        inputs, targets = self._on_device(pair.chunk(world.size, dim=1)[world.rank].contiguous())
        size = self.micro_batch_size * pieces
        return list(zip(inputs.split(size), targets.split(size), strict=True))

    def _respell(self, rows: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """Where three tokens recur in a window, the last may become another of its kind, the same
        each time: ROMEO may turn into ROMUL. Returns where each new spelling first is."""
        triples = _phrase_ids(rows, 3) + np.arange(len(rows))[:, None]  # each row has its own
        # For each distinct triple, where it first ends and how often. For each place, its triple.
        found = np.unique(triples, return_index=True, return_inverse=True, return_counts=True)
        _, first_places, triple_at, counts = found
        last_tokens, is_new = rows.flat[first_places], np.zeros(rows.shape, bool)
        is_drawn = (counts > 1) & (random.rand(len(counts)) < RESPELT_SHARE)
        for is_of_kind in self._kinds:  # lower case, then upper case
            chosen = is_drawn & is_of_kind[last_tokens]
            last_tokens[chosen] = random.choice(np.flatnonzero(is_of_kind), chosen.sum())
            is_new.flat[first_places[chosen]] = True
        rows[:] = last_tokens[triple_at].reshape(rows.shape)
        return is_new

    def _plant_phrase(
        self, row: np.ndarray, is_new: np.ndarray, random: np.random.RandomState
    ) -> None:
        """Write the same random tokens over three places in the row."""
        phrase = random.randint(self.cfg.model.vocab_size, size=PHRASE_LENGTH)
        slot = PHRASE_LENGTH + 1
        for time, start in enumerate(np.sort(random.permutation(len(row) // slot)[:3]) * slot):
            row[start : start + PHRASE_LENGTH] = phrase
            is_new[start : start + slot] = time == 0
            is_new[[start, start + PHRASE_LENGTH]] = True  # nothing says where it starts or ends


def _phrase_ids(tokens: np.ndarray, length: int) -> np.ndarray:
    """For each place, a hash of the `length` tokens that end there."""
    ids = np.zeros(tokens.shape, np.int64)
    for back in range(length):
        ids = (ids + np.roll(tokens, back, axis=-1)) * 1_000_003  # it may overflow, harmlessly
    return ids
