"""LAMBADA and HellaSwag, by the rules of lm-evaluation-harness.

Each asks how likely a model finds some endings of a context. Only the endings go through the
output layer, and the endings of one context share its keys and values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..distributed import World
from ..edits.stock import why_edited
from ..loss import IGNORED
from ..model import GPTModel, KVCache
from ..precision import Precision
from ..text.task_files import read_questions
from ..text.tokenizer import Tokenizer
from .evaluate import Score, my_share, scoring

BATCH_TOKENS = {"cpu": 1024, "other": 16_384}


@dataclass(frozen=True)
class Example:
    context: list[int]
    endings: list[list[int]]
    characters: list[int]  # of each ending
    label: int


@dataclass(frozen=True)
class Task:
    name: str
    examples: list[Example]


def load_task(name: str, file: str | None, tokenizer: Tokenizer, limit: int | None = None) -> Task:
    examples = []
    for question in read_questions(name, file)[:limit]:
        # Spaces at the end of the context go with the ending, as a word's tokens begin with one.
        context = tokenizer.encode(question.context.rstrip()).tolist()
        wholes = (tokenizer.encode(f"{question.context} {e}").tolist() for e in question.endings)
        endings = [whole[len(context) :] for whole in wholes]
        characters = [max(len(ending), 1) for ending in question.endings]
        context = tokenizer.start_tokens + context or [tokenizer.end_of_text]
        examples.append(Example(context, endings, characters, question.label))
    return Task(name, examples)


def score_task(
    model: GPTModel,
    task: Task,
    window: int,
    precision: Precision,
    world: World,
    show_bar: bool = False,
    between_batches: Callable[[], None] = lambda: None,
) -> dict:
    """All ranks call this, and share the examples."""
    counts, loss = torch.zeros(3, dtype=torch.int64), torch.zeros((), dtype=torch.float64)
    scored = _scored(model, task.examples, window, precision, world, show_bar, between_batches)
    for example, losses, greedy in scored:
        right = greedy[0] if task.name == "lambada" else losses.argmin() == example.label
        right_by_length = (losses / torch.tensor(example.characters)).argmin() == example.label
        counts += torch.tensor([1, int(right), int(right_by_length)])
        loss += losses[example.label]
    examples, correct, correct_norm = world.sum(counts).tolist()
    result = {"examples": examples, "correct": correct, "accuracy": correct / examples}
    if task.name == "hellaswag":
        return result | {"correct_norm": correct_norm, "accuracy_norm": correct_norm / examples}
    per_word = Score(world.sum(loss).item() / examples, examples, correct)
    return result | {"perplexity": per_word.perplexity}


def likeliest_endings(
    model: GPTModel, examples: list[Example], precision: Precision, world: World
) -> list[int]:
    """For each example, the number of the ending whose tokens are likeliest together."""
    scored = _scored(model, examples, model.cfg.context_length, precision, world)
    best = {id(example): int(losses.argmin()) for example, losses, _ in scored}
    return [best[id(example)] for example in examples]


def describe_task(name: str, result: dict) -> str:
    text = "accuracy {accuracy:.4f} ({correct:,} of {examples:,}), ".format(**result)
    if name == "lambada":
        return f"LAMBADA: {text}perplexity {result['perplexity']:,.2f}"
    return f"HellaSwag: {text}by length {result['accuracy_norm']:.4f}"


def _shared(example: Example, window: int) -> int:
    """The context's tokens that go through the model once for all endings."""
    fits = len(example.context) + max(map(len, example.endings)) <= window + 1
    return len(example.context) - 1 if fits and len(example.endings) > 1 else 0


def _batches(examples: list[Example], window: int, budget: int) -> Iterator[list[Example]]:
    """Those of a batch share equally many tokens, and are about equally long after them."""

    def rest(example: Example) -> int:
        longest = len(example.context) + max(map(len, example.endings))
        return min(longest - _shared(example, window), window)

    ordered = sorted(examples, key=lambda e: (_shared(e, window), rest(e)))
    for _, group in groupby(ordered, key=lambda e: _shared(e, window)):
        batch: list[Example] = []
        for example in group:
            too_full = (len(batch) + 1) * len(example.endings) * rest(example) > budget
            if batch and (too_full or rest(example) > 1.25 * rest(batch[0])):  # padding is waste
                yield batch
                batch = []
            batch.append(example)
        yield batch


def _scored(
    model: GPTModel,
    examples: list[Example],
    window: int,
    precision: Precision,
    world: World,
    show_bar: bool = True,
    between_batches: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Example, Tensor, Tensor]]:
    """This rank's examples, with each ending's summed loss, and whether it is the greedy one."""
    budget = BATCH_TOKENS["cpu" if world.device.type == "cpu" else "other"]
    batches, takes_caches = list(_batches(examples, window, budget)), not why_edited(model)
    with scoring(model, precision) as score:
        for batch in my_share(batches, world, show_bar, between_batches):
            shared = _shared(batch[0], window) if takes_caches else 0
            rows = [(example.context, ending) for example in batch for ending in example.endings]
            tokens = _padded([context + ending for context, ending in rows], shared, window, 0)
            masked = [[IGNORED] * len(context) + ending for context, ending in rows]
            inputs, targets = tokens[:, :-1], _padded(masked, shared, window, IGNORED)[:, 1:]
            choices, caches = [len(example.endings) for example in batch], []
            if shared:
                caches = [KVCache(shared + inputs.shape[1]) for _ in model.trf_blocks]
                openings = [example.context[:shared] for example in batch]
                model.hidden(torch.tensor(openings, device=world.device), caches)
            for cache in caches:
                cache.store = cache.store.repeat_interleave(choices[0], dim=1)
            losses, hits = score(inputs.to(world.device), targets, caches)
            by_token = torch.cat([losses, ~hits], dim=1).cpu().double()  # (tokens, 2)
            row = (targets != IGNORED).nonzero()[:, 0]
            summed, misses = by_token.new_zeros(len(rows), 2).index_add_(0, row, by_token).T
            yield from zip(batch, summed.split(choices), (misses == 0).split(choices), strict=True)


def _padded(rows: list[list[int]], shared: int, window: int, filler: int) -> Tensor:
    """Less the shared tokens, and cut from the left to fit the window. No token looks ahead, so
    padding on the right changes nothing before it."""
    return pad_sequence([torch.tensor(row[shared:][-window - 1 :]) for row in rows], True, filler)
