"""generate.py's loop, for many prompts at once.

One token of one prompt reads all the weights, and does next to no arithmetic with each. A batch
reads them once for all its rows. Three things keep that batch full of useful work:

- Each row has a length of its own, so a finished row can give its place to a waiting prompt.
- The opening that all prompts share, such as a system message, goes through the model once.
- Prompts are read in by length, so that little of a pass is padding.

In the shapes, b is the number of rows in a pass, and n the number of new tokens in each.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from statistics import median
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from ..edits.fingerprints import edit_fingerprint
from ..edits.layers import why_mask_is_not_stock
from ..edits.stock import acting_swaps, why_edited
from ..faster import FOR_ANY_SHAPE
from ..generate import Sampling, generate_tokens, pick_token
from ..lora import LoRALinear
from ..model import FeedForward, GPTModel, KVCache, MultiHeadAttention
from ..precision import Precision
from ..qwen3 import Qwen3Attention, Qwen3Model, SwiGLU, rope_angles
from .onednn import onednn_available, packed_linear

MOST_ROWS = 128
CACHE_BYTES = 2**30  # where keys and values would take more, there are fewer rows
PASS_TOKENS = 512  # of prompts, in one pass
READ_AHEAD = 2048  # prompts
FEWEST_TO_PACK = 8  # prompts. Fewer do not repay a copy of the weights


@dataclass
class _Row:
    tokens: list[int]  # the prompt, and then the answer so far
    prompt_length: int
    final_length: int  # unless it stops by itself, at one of the `ends`
    ends: set[int]
    generator: torch.Generator = field(default_factory=torch.Generator)

    def is_finished(self) -> bool:
        has_stopped = len(self.tokens) > self.prompt_length and self.tokens[-1] in self.ends
        return has_stopped or not 0 < len(self.tokens) < self.final_length


def generate_many(
    model: GPTModel,
    prompts: Iterable[list[int]],
    max_new_tokens: int,
    sampling: Sampling,
    precision: Precision,
    end_tokens: Iterable[int],
) -> Iterator[list[int]]:
    """Each prompt's new tokens, in order, up to and including its end token if one comes.

    An answer is cut off where the model's context is full. An empty prompt gets no tokens.
    """
    ends, longest = set(end_tokens), model.cfg.context_length + 1
    decode = _one_at_a_time if why_not_batched(model) else _in_batches
    rows = (_Row(list(p), len(p), min(len(p) + max_new_tokens, longest), ends) for p in prompts)
    while group := list(islice(rows, READ_AHEAD)):
        work = decode(model, [row for row in group if not row.is_finished()], sampling, precision)
        for row in group:
            while not row.is_finished():
                next(work)
            yield row.tokens[row.prompt_length :]


def shared_opening(sequences: list[list[int]]) -> list[int]:
    agreed = takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return [column[0] for column in agreed]


def why_not_batched(model: GPTModel) -> str:
    """`_Batch` spells out the way through a block, so that way must be the stock one."""
    if reason := "KVCache was edited" if edit_fingerprint(KVCache) else why_edited(model):
        return reason
    for layer in (layer for layer in model.modules() if isinstance(layer, MultiHeadAttention)):
        shape = getattr(layer, "cfg", model.cfg), layer.n_heads, type(layer.dropout)
        replaced = any(edit_fingerprint(swap.runs) for swap in acting_swaps(layer))
        if replaced or shape != (model.cfg, model.cfg.n_heads, nn.Dropout):
            return "its attention was edited"
        if reason := why_mask_is_not_stock(layer):
            return reason
    return ""


def _one_at_a_time(
    model: GPTModel, rows: list[_Row], sampling: Sampling, precision: Precision
) -> Iterator[None]:
    for row in rows:
        room = row.final_length - row.prompt_length
        tokens = generate_tokens(model, row.tokens, room, sampling, precision)
        while not row.is_finished():
            row.tokens.append(next(tokens))
        yield


def _in_batches(
    model: GPTModel, rows: list[_Row], sampling: Sampling, precision: Precision
) -> Iterator[None]:
    """Pauses after each pass, so that finished answers can be handed out."""
    usual = int(median(row.final_length for row in rows))
    packed = _packed_layers(model, precision) if len(rows) >= FEWEST_TO_PACK else {}

    def size(row: _Row) -> int:
        return (row.final_length // (2 * usual)).bit_length()

    # A batch has room for its longest row in every row, so far longer rows get their own batch.
    for _, similar in groupby(sorted(rows, key=size, reverse=True), size):
        waiting = deque(similar)
        batch = _Batch(model, list(waiting), sampling, precision, packed)
        while waiting or batch.rows:
            # Reading prompts in takes a pass of its own, so wait until it serves several.
            if waiting and (free := batch.size - len(batch.rows)) > batch.size // 8:
                batch.admit([waiting.popleft() for _ in range(min(free, len(waiting)))])
            else:
                batch.step()
            batch.release()
            yield
        del batch  # before the next one takes as much memory


def _packed_layers(model: GPTModel, precision: Precision) -> dict[nn.Module, Callable]:
    """In fp32 on an x86 CPU, a faster copy of each linear layer, if there is memory to spare."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    suits = precision.name == "fp32" and precision.hardware.backend == "cpu" and is_x86
    fits = sum(p.nbytes for p in model.parameters()) < psutil.virtual_memory().available / 3
    packed: dict[nn.Module, Callable] = {}
    for layer in model.modules() if suits and fits and onednn_available() else ():
        if isinstance(layer, LoRALinear):
            merged = torch.addmm(layer.weight, layer.lora_b, layer.lora_a)
            packed[layer] = packed_linear(merged, layer.bias)
        elif isinstance(layer, nn.Linear):
            packed[layer] = packed_linear(layer.weight, layer.bias)
    return packed


class _Batch:
    """The rows that are being answered. Row i has its keys and values at place i of the cache."""

    def __init__(
        self,
        model: GPTModel,
        rows: list[_Row],
        sampling: Sampling,
        precision: Precision,
        packed: dict,
    ) -> None:
        self.model, self.sampling, self.precision, self.packed = model, sampling, precision, packed
        self.rows: list[_Row] = []
        cfg, self.device = model.cfg, next(model.parameters()).device
        capacity = max(row.final_length for row in rows) - 1  # the last token is never read
        shape = (len(model.trf_blocks), 2, cfg.kv_heads, capacity, cfg.head_size)
        fitting = CACHE_BYTES // (torch.Size(shape).numel() * precision.dtype.itemsize)
        self.size = max(min(MOST_ROWS, fitting, len(rows)), 1)
        # Zeros, because a place that attention masks out must still hold a finite number.
        self.cache = torch.zeros(self.size, *shape, dtype=precision.dtype, device=self.device)
        if isinstance(model, Qwen3Model):
            angles = rope_angles(0, capacity, cfg.head_size, self.device, cfg)
            self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles, angles], 1).sin()

        # Each row keeps at least its last token, whose logits it needs.
        opening = shared_opening([row.tokens[:-1] for row in rows])
        self.shared = len(opening)
        for start in range(0, self.shared, PASS_TOKENS):
            self._hidden(0, [opening[start : start + PASS_TOKENS]], [start])
        self.cache[1:, ..., : self.shared, :] = self.cache[:1, ..., : self.shared, :]

    def admit(self, rows: list[_Row]) -> None:
        """Read these prompts in, and pick the first token of each."""
        rows = sorted(rows, key=lambda row: -row.prompt_length)
        last_states: list[Tensor] = []
        while len(last_states) < len(rows):
            first = len(last_states)
            longest = rows[first].prompt_length
            together = rows[first : first + max(PASS_TOKENS // (longest - self.shared), 1)]
            together = [row for row in together if row.prompt_length > 0.85 * longest]
            # Only a prompt that is alone in its pass can be so long as to need several.
            for start in range(self.shared, longest, PASS_TOKENS):
                pieces = [row.tokens[start : start + PASS_TOKENS] for row in together]
                states = self._hidden(len(self.rows) + first, pieces, [start] * len(pieces))
            last_states += states
        for row in rows:
            row.generator.manual_seed(self.sampling.seed)
        self.rows += rows
        self._pick(rows, torch.stack(last_states))

    def step(self) -> None:
        """One more token for every row."""
        starts = [len(row.tokens) - 1 for row in self.rows]
        self._pick(self.rows, self._hidden(0, [row.tokens[-1:] for row in self.rows], starts))

    def release(self) -> None:
        """Drop the finished rows. The last row moves into each gap, so a pass takes one slice."""
        for place, row in reversed(list(enumerate(self.rows))):
            if row.is_finished() and (last := self.rows.pop()) is not row:
                own = slice(self.shared, len(last.tokens) - 1)
                self.cache[place, ..., own, :] = self.cache[len(self.rows), ..., own, :]
                self.rows[place] = last

    @torch.inference_mode()
    def _pick(self, rows: list[_Row], states: Tensor) -> None:
        with self.precision.autocast():
            logits = self._run(self.model.out_head, states)[:, : self.model.cfg.vocab_size]
        logits = logits.float().cpu()  # (b, vocab_size)
        best = logits.numpy().argmax(1)  # many times as fast as torch's
        if self.sampling.temperature or not logits[range(len(rows)), best].isfinite().all():
            pairs = zip(logits, rows, strict=True)
            best = [pick_token(its_own, self.sampling, row.generator) for its_own, row in pairs]
        for row, token in zip(rows, best, strict=True):
            row.tokens.append(int(token))

    @torch.inference_mode()
    def _hidden(self, first: int, pieces: list[list[int]], starts: list[int]) -> Tensor:
        """The state after each piece of tokens, (b, emb_dim). The pieces belong to the rows from
        `first` on, and the first piece is the longest. `starts` are their positions."""
        model, n, device = self.model, len(pieces[0]), self.device
        # Padding leaves keys past a row's end. They are masked until real ones replace them.
        tokens = torch.tensor([piece + [0] * (n - len(piece)) for piece in pieces], device=device)
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(n, device=device)
        seen = max(starts) + n
        caches = self.cache[first : first + len(pieces), ..., :seen, :].unbind(1)
        future = torch.arange(seen, device=device) > positions[:, None, :, None]  # (b, 1, n, seen)
        mask = torch.zeros_like(future, dtype=self.cache.dtype).masked_fill_(future, -torch.inf)
        mask = mask.repeat(1, 1, model.cfg.n_heads // model.cfg.kv_heads, 1)
        rows = torch.arange(len(pieces), device=device)
        with self.precision.autocast(), sdpa_kernel(FOR_ANY_SHAPE):
            x, turns = model.tok_emb(tokens), None
            if isinstance(model, Qwen3Model):
                turns = self.cos[positions, None], self.sin[positions, None]
            else:
                x = x + model.pos_emb(positions)
            x = model.drop_emb(x)
            block: Any
            for block, cache in zip(model.trf_blocks, caches, strict=True):
                queries, keys_and_values = self._heads(block.att, block.norm1(x), turns)
                cache[rows[:, None], :, :, positions] = keys_and_values.to(cache.dtype)
                context = _attend(queries, cache, mask)
                x = x + block.drop_shortcut(self._run(block.att.out_proj, context))
                x = x + block.drop_shortcut(self._run(block.ff, block.norm2(x)))
            return model.final_norm(x[rows, [len(piece) - 1 for piece in pieces]])

    def _run(self, layer: nn.Module, x: Tensor) -> Tensor:
        """`layer(x)`, with the packed copies of its linear layers."""
        if isinstance(layer, SwiGLU):
            gate = F.silu(self._run(layer.gate, x))
            return self._run(layer.down, gate.mul_(self._run(layer.up, x)))
        if isinstance(layer, FeedForward):
            for part in layer.layers:
                x = self._run(part, x)
            return x
        return self.packed.get(layer, layer)(x)

    def _heads(self, attention: Any, x: Tensor, turns: tuple | None) -> tuple[Tensor, Tensor]:
        """Queries (b, n, n_heads, head_dim), and keys and values (b, n, 2, kv_heads, head_dim)"""
        cfg = self.model.cfg
        heads = self._run(attention.qkv, x).unflatten(-1, (-1, cfg.head_size))
        if turns and isinstance(attention, Qwen3Attention):
            turned = heads[:, :, : cfg.n_heads + cfg.kv_heads]
            queries, keys = turned.split([cfg.n_heads, cfg.kv_heads], 2)
            pair = torch.cat([attention.q_norm(queries), attention.k_norm(keys)], 2)
            cos, sin = turns
            turned.copy_((pair * cos).addcmul_(pair.roll(cfg.head_size // 2, -1), sin))
        return heads[:, :, : cfg.n_heads], heads[:, :, cfg.n_heads :].unflatten(2, (2, -1))


def _attend(queries: Tensor, cache: Tensor, mask: Tensor) -> Tensor:
    """The query heads that share a head of keys go in as more rows, so no key is copied."""
    (b, n, _, head_dim), (keys, values) = queries.shape, cache.unbind(1)
    grouped = queries.transpose(1, 2).reshape(b, keys.shape[1], -1, head_dim)
    context = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask)
    return context.reshape(b, -1, n, head_dim).transpose(1, 2).flatten(2)
