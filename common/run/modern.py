"""--recipe modern: the tokenizer, shape and regularisation that suit a text and a budget.

docs/recipes.md states these rules in words. A flag always overrules them.
"""

import math
from argparse import Namespace
from typing import NamedTuple

from ..config import ModelConfig
from ..distributed import World
from ..measure.flops import count_parameters, flops_per_token
from .machine import Machine
from .options import fill
from .settings import default_batch, default_lr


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
FEWEST_STEPS = 1000  # on a GPU, the batch grows only while the run still has this many
WEIGHTS_PER_BYTE = 1.5  # a larger model would mostly learn the text by heart
MOST_EPOCHS = 40
LARGEST_NOTE = (
    "this is the largest size that the modern recipe chooses by itself, however long the run. "
    "For a larger one, give --preset, or --n-layers and --emb-dim"
)


def size_and_budget(
    text_bytes: int, minutes: float | None, machine: Machine, world: World
) -> tuple[Size, float]:
    """The size, and the FLOPs that the minutes buy at that size. A GPU is slower on a narrower
    model, so each smaller size that comes into question is timed in its turn."""
    if machine.is_cpu and not minutes:
        return choose_size(text_bytes, DEFAULT_CPU_FLOPS), DEFAULT_CPU_FLOPS
    size = choose_size(text_bytes, math.inf)
    if not minutes and not machine.flops_per_second(model_of(size), world):
        return choose_size(text_bytes, DEFAULT_GPU_FLOPS), DEFAULT_GPU_FLOPS
    while True:
        flops = machine.flops_in(minutes or DEFAULT_GPU_MINUTES, model_of(size), world)
        affordable = choose_size(text_bytes, flops)
        if SIZES.index(affordable) >= SIZES.index(size):
            return size, flops
        size = affordable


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


def with_size(args: Namespace, size: Size) -> Namespace:
    """What can be settled before the text is tokenised."""
    values: dict = {"optimizer": "muon", "schedule": "linear", "final_lr_share": 0.0}
    values["shift_windows"] = True
    if not args.init_from:
        values |= {"arch": "qwen3", "tie_head": True}
        values["vocab_size"] = None if args.tokenizer else size.vocab_size
    if not args.init_from and not args.preset:
        values |= {name: getattr(size, name) for name in Size._fields[1:5]}
        if args.emb_dim:
            counts = range(1, max(args.emb_dim // 32, 1) + 1)
            values["n_heads"] = max(n for n in counts if n == 1 or args.emb_dim % (2 * n) == 0)
    return fill(args, values)


def with_length(
    args: Namespace,
    model: ModelConfig,
    base_batch: int,
    train_tokens: int,
    flops: float,
    machine: Machine,
) -> Namespace:
    """The batch, the dropout and the decay; and the steps, unless --minutes is to set them."""
    windows = (train_tokens - 1) // args.context_length
    affordable = flops / flops_per_token(model, args.context_length) / train_tokens
    epochs = args.epochs or min(affordable, MOST_EPOCHS)
    most = epochs * windows / (args.steps or FEWEST_STEPS)
    args = fill(args, {"batch_size": default_batch(args, base_batch, most, machine)})
    if args.steps:
        epochs = args.steps * args.batch_size / windows
    elif not args.minutes and not args.epochs:
        args = fill(args, {"steps": math.ceil(epochs * windows / args.batch_size)})
    dropout = round(min(max(0.05 * math.log2(epochs / 4.5), 0), 0.2) * 20) / 20
    if args.init_from:  # fine-tuning keeps its gentler defaults
        return args
    lr = args.lr or default_lr("modern", None, None, model.emb_dim)
    # The more often the text repeats, the sooner weight decay must make a weight forget its past.
    memory_in_steps = max(7.5 / epochs, 0.5) * windows / args.batch_size
    decay = min(max(1 / (lr * memory_in_steps), 0.1), 4.0)
    return fill(args, {"dropout": dropout, "weight_decay": float(f"{decay:.2g}")})


def most_steps(args: Namespace, windows: int) -> int:
    return math.ceil(MOST_EPOCHS * windows / args.batch_size)
