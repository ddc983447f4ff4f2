"""--recipe modern: the tokenizer, shape and regularisation that suit a text and a budget.

docs/recipes.md states these rules in words. A flag always overrules them.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..config import ModelConfig, RunConfig
from ..copying import PIECES, repeated_share
from ..distributed import World
from ..flags.options import Options
from ..measure.flops import count_parameters, flops_per_token
from ..support.errors import UserError
from ..text.dataset import Dataset
from .timing import Machine, shape_flops_per_second
from .values import Start


class Size(NamedTuple):
    vocab_size: int
    context_length: int
    emb_dim: int
    n_heads: int
    n_layers: int
    batch_size: int


SIZES = (
    Size(512, 64, 64, 2, 2, batch_size=8),
    Size(1024, 128, 64, 2, 2, batch_size=8),
    Size(2048, 128, 96, 3, 2, batch_size=16),
    Size(2048, 128, 128, 4, 2, batch_size=16),
    Size(2048, 256, 128, 2, 4, batch_size=8),
    Size(4096, 256, 192, 3, 4, batch_size=16),
    Size(4096, 256, 256, 4, 6, batch_size=32),
    Size(8192, 512, 384, 6, 6, batch_size=32),
    Size(16384, 512, 512, 8, 8, batch_size=64),
    Size(32768, 1024, 768, 12, 12, batch_size=64),
)
# The budget without --minutes. The last is for a described card whose speed is not known.
DEFAULT_CPU_FLOPS, DEFAULT_GPU_MINUTES, DEFAULT_GPU_FLOPS = 1e13, 3, 5e15
# On a GPU, the batch grows only while the run, and each epoch, still has this many steps.
# The rule for weight decay was not made for shorter epochs, and over-regularises them.
FEWEST_STEPS, FEWEST_STEPS_AN_EPOCH = 1000, 150
# A CPU whose passes prove so many times as fast as was assumed gets a plan for three times the
# speed. Whole steps are slower than passes alone.
FAR_FASTER = 4
WEIGHTS_PER_BYTE = 1.5  # a larger model would mostly learn the text by heart
MOST_EPOCHS = 40
DROPOUT, EPOCHS_WITHOUT_DROPOUT = 0.1, 30  # In a shorter run, weight decay alone did better.
MOST_WEIGHTS_FOR_TRICKS = 1e7  # short_text.py has not been tried on larger models
COPYING_SIZE = SIZES[3]
ENOUGH_REPEATS = 0.01  # for copying to pay. Middlemarch has 0.002, and Shakespeare 0.026.
DECAY_WITH_COPYING = 0.6  # of the usual weight decay, as its batches are harder to learn by heart
TOO_SHORT_NOTE = (
    f". But past {MOST_EPOCHS} epochs the model could learn this text by heart, so it stops at "
    "{:,}: more text would fill the time"
)
LARGEST_NOTE = (
    "this is the largest size that the modern recipe chooses by itself, however long the run. "
    "For a larger one, give --preset, or --n-layers and --emb-dim"
)


@dataclass(frozen=True)
class Budget:
    size: Size
    flops: float
    minutes: float | None = None  # to fill, if no flag gives the run's length


def choose_budget(options: Options, text_bytes: int, machine: Machine, world: World) -> Budget:
    budget = _size_and_flops(options, text_bytes, machine, world)
    # A short text has too few examples of each token of a large vocabulary.
    most = max(2 ** round(math.log2(1.6 * math.sqrt(text_bytes + 1))), SIZES[0].vocab_size)
    return replace(budget, size=budget.size._replace(vocab_size=min(budget.size.vocab_size, most)))


def _size_and_flops(options: Options, text_bytes: int, machine: Machine, world: World) -> Budget:
    """The size, and the FLOPs that the minutes buy at that size. A GPU is slower on a narrower
    model, so each smaller size that comes into question is timed in its turn."""
    minutes = None if options.steps or options.dry_run else options.minutes
    size = choose_size(text_bytes, math.inf)
    if not minutes and (machine.is_cpu or not machine.flops_per_second(model_of(size), world)):
        flops = DEFAULT_CPU_FLOPS if machine.is_cpu else DEFAULT_GPU_FLOPS
        return Budget(choose_size(text_bytes, flops), flops)
    while True:
        flops = machine.flops_in(minutes or DEFAULT_GPU_MINUTES, model_of(size), world)
        affordable = choose_size(text_bytes, flops)
        if SIZES.index(affordable) >= SIZES.index(size):
            break
        size = affordable
    if machine.is_cpu and machine.device is not None and machine.cpu_speedup == 1:
        timed = shape_flops_per_second(model_of(size), machine.precision, machine.device) or 0
        if 60 * (minutes or 0) * min(world.gather(timed)) > FAR_FASTER * flops:
            return _size_and_flops(options, text_bytes, replace(machine, cpu_speedup=3), world)
    has_length = options.steps or options.epochs or options.minutes
    return Budget(size, flops, None if has_length else DEFAULT_GPU_MINUTES)


def model_of(size: Size) -> ModelConfig:
    return ModelConfig(*size[:5], tie_head=True, arch="qwen3")


def choose_size(text_bytes: int, flops: float) -> Size:
    """The largest that the text can fill, and that the budget can train."""
    for size in reversed(SIZES):
        model = model_of(size)
        weights = count_parameters(model)
        tokens = flops / flops_per_token(model, size.context_length)
        enough = 1.5 * weights * (weights / 7e5) ** 0.3  # tokens: 7 a weight at 124M
        if weights <= WEIGHTS_PER_BYTE * text_bytes and tokens >= enough:
            return size
    return SIZES[0]


def vocab_to_learn(options: Options, budget: Budget | None) -> int | None:
    if options.vocab_size or not budget or options.init_from or options.tokenizer:
        return options.vocab_size
    return budget.size.vocab_size


def heads_for(emb_dim: int) -> int:
    """As many as leave each at least 32 features, in the pairs that RoPE needs."""
    counts = range(1, max(emb_dim // 32, 1) + 1)
    return max(n for n in counts if n == 1 or emb_dim % (2 * n) == 0)


def teaches_copying(
    options: Options, model: ModelConfig, start: Start, dataset: Dataset, budget: Budget | None
) -> bool:
    """By default only at the size where it was measured, and on a text that repeats itself."""
    if start.saved:
        return start.saved.cfg.teach_copying
    is_new = not (start.loaded or options.instructions or options.preset)
    has_room = model.arch == "qwen3" and model.n_layers >= 2 and model.n_heads >= 3
    window = options.context_length or PIECES * model.context_length
    if not (budget and is_new and has_room and window >= 128 and window % PIECES == 0):
        if options.teach_copying:
            raise UserError(
                "--teach-copying is for a new model of --recipe modern, with no --preset, on plain "
                "text. It needs Qwen3's blocks, 2 layers, 3 heads, and a --context-length of 128 "
                f"or more that divides by {PIECES}. Change those flags, or leave it out."
            )
        return False
    if options.teach_copying is not None:
        return options.teach_copying
    was_measured = budget.size[1:] == COPYING_SIZE[1:] and not options.tokenizer
    return was_measured and repeated_share(np.asarray(dataset.train[: 2**20])) >= ENOUGH_REPEATS


def regularisation(
    epochs: float, steps_per_epoch: float, lr: float, copies: bool = False
) -> tuple[float, float]:
    """The dropout and the weight decay. Both grow with the number of epochs."""
    dropout = DROPOUT if epochs > EPOCHS_WITHOUT_DROPOUT else 0.0
    # Weight decay makes a weight forget its past in 1 / (lr * decay) steps.
    memory_in_steps = max(7.5 / epochs, 0.5) * steps_per_epoch
    decay = min(max((DECAY_WITH_COPYING if copies else 1) / (lr * memory_in_steps), 0.1), 4.0)
    return dropout, float(f"{decay:.2g}")


def overfits(model: ModelConfig, epochs: float) -> bool:
    """Enough for softening to pay. A narrower model needs a long run."""
    return model.emb_dim >= 128 or epochs > EPOCHS_WITHOUT_DROPOUT


def is_plain_and_small(options: Options, budget: Budget, model: ModelConfig) -> bool:
    """Like the models in which neither a tied head nor clipping showed a gain on two texts."""
    is_small = budget.size.n_layers <= 2 and model.emb_dim <= 128
    return is_small and not (options.preset or options.tokenizer)


def softening(epochs: float) -> float:
    """The factor for the finished model's logits. Each rereading makes it more overconfident."""
    return round(1 - 0.015 * min(max(epochs - 1, 0), 4), 2)


def most_steps(cfg: RunConfig, dataset: Dataset) -> float:
    """The most that --minutes may become. Only the modern recipe has a limit."""
    if cfg.recipe != "modern":
        return math.inf
    return math.ceil(MOST_EPOCHS * dataset.sequences(cfg.context_length) / cfg.batch_size)
