"""What was asked for. Each flag of the training scripts is declared here, once.

To add a flag, add a field. The command line, config files, the Python API, config.toml and
--resume all take it from here, and your code reads it as `options.its_name`.
"""

from argparse import BooleanOptionalAction
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..config import PRESETS, RECIPES
from .arguments import non_negative, path, positive, real, whole


class Loop(NamedTuple):
    """What a script's training loop does. A plan goes by this, and never by the script's name."""

    optimised: bool = True  # it can apply speed-ups and recipes
    distributed: bool = False
    sharded: bool = False


LOOPS = {
    "orig": Loop(optimised=False),  # 00
    "train": Loop(),  # 01
    "ddp": Loop(distributed=True),  # 02
    "fsdp": Loop(distributed=True, sharded=True),  # 03
}
EVERY_SCRIPT = tuple(LOOPS)
OPTIMISED, DISTRIBUTED = EVERY_SCRIPT[1:], EVERY_SCRIPT[2:]
MODEL, TRAINING, SPEED = "model", "training", "speed-ups (none changes the mathematics)"
OUTPUT, RANKS = "output", "several ranks"
ON_OR_OFF: dict = {"action": BooleanOptionalAction}  # it has a --no- form
SWITCH: dict = {"action": "store_true", "default": False}
TEMPLATES = ("alpaca", "plain")  # text/chat/template.py spells them out
LENGTH = real(lambda value: 0 < value <= 1e6, "above 0 and at most a million")
SHARE = real(lambda value: 0 <= value <= 1, "from 0 to 1")
RATE = real(lambda value: 0 <= value < 1, "at least 0 and below 1")


def declare(
    group: str,
    help: str,
    scripts: Sequence[str] = EVERY_SCRIPT,
    default: Any = None,
    recorded: bool = True,
    **for_argparse: Any,
) -> Any:
    """A flag is `recorded` in config.toml, and kept on resume, unless it concerns only one call."""
    about = {"group": group, "scripts": scripts, "recorded": recorded}
    return field(default=default, metadata=about | {"argparse": for_argparse | {"help": help}})


def speedup(help: str) -> Any:
    return declare(SPEED, help, OPTIMISED, **ON_OR_OFF)


def output(help: str, **for_argparse: Any) -> Any:
    return declare(OUTPUT, help, recorded=False, **for_argparse)


@dataclass(frozen=True)
class Options:
    """None means that the flag was left out. planning/ then chooses a value."""

    script: str = "train"
    from_python: bool = False  # these came from gptspeed.train, and not from a command line

    # Other commands take these too, so text/request.py and arguments.py declare their flags.
    data: Sequence[str] | None = None
    instructions: Sequence[str] | None = None
    encoding: str | None = None
    text_field: Sequence[str] | None = None
    max_tokens: int | None = None
    val_data: Sequence[str] | None = None
    val_tokens: int | None = None
    device: str = "auto"
    precision: str | None = None

    preset: str | None = declare(
        MODEL,
        "a named model size (default: one that suits the text and the device)",
        type=str.lower,
        choices=PRESETS,
    )
    n_layers: int | None = declare(
        MODEL, "the number of transformer blocks (default: the preset's)", type=whole(1, 1000)
    )
    emb_dim: int | None = declare(
        MODEL, "the model's width (default: the preset's)", type=whole(1, 2**16)
    )
    n_heads: int | None = declare(
        MODEL,
        "the number of attention heads. A .pth file does not record it, so it may need this too",
        type=whole(1),
    )
    tie_head: bool | None = declare(
        MODEL, "use one matrix as both the embedding and the output layer", **ON_OR_OFF
    )
    arch: str | None = declare(
        MODEL,
        "the book's blocks or Qwen3's (default: gpt2, but qwen3 in the modern recipe)",
        OPTIMISED,
        choices=("gpt2", "qwen3"),
    )
    context_length: int | None = declare(
        MODEL, "the number of tokens in a sequence (default: the preset's)", type=whole(1, 2**20)
    )
    init_from: str | None = declare(
        MODEL,
        "fine-tune this model: a run folder, gpt2, a Hugging Face id or folder, or a .pth file",
        metavar="MODEL",
    )
    lora: int | None = declare(
        MODEL,
        "freeze the model of --init-from, and train LoRA adapters of this rank",
        OPTIMISED,
        type=whole(1, 4096),
        metavar="RANK",
    )
    template: str | None = declare(
        MODEL,
        "the chat template for --instructions (default: the model's own, else plain)",
        choices=TEMPLATES,
    )
    edit: Path | Callable | None = declare(
        MODEL, "a Python file whose edit(model) changes the model", type=path, metavar="FILE"
    )
    tokenizer: str | None = declare(
        MODEL, "gpt2, bytes or a folder (default: gpt2, or the model's)"
    )
    vocab_size: int | None = declare(
        MODEL,
        "learn a tokenizer of this size from the text. For files of token ids, the number of ids",
        type=whole(2),
    )

    config: str | None = declare(
        TRAINING,
        "read flags from this TOML file. The command line overrules it",
        recorded=False,
        metavar="FILE",
    )
    steps: int | None = declare(
        TRAINING,
        "the number of optimizer steps (default: the preset's, or fewer on a short text)",
        type=whole(1),
    )
    epochs: float | None = declare(
        TRAINING, "the number of passes over the text, in place of --steps", type=LENGTH
    )
    minutes: float | None = declare(
        TRAINING, "train for this long, in place of --steps", type=LENGTH
    )
    pace: Sequence[int] | None = declare(
        TRAINING,
        "you need not give this. A run of --minutes records here how it spread its learning "
        "rate's decay over the steps, so that its config.toml repeats it exactly",
        type=whole(1),
        nargs="+",
        action="extend",
        metavar="STEP",
    )
    dry_run: bool = declare(
        TRAINING,
        "take one step, evaluate and save, to see that everything works",
        recorded=False,
        **SWITCH,
    )
    batch_size: int | None = declare(
        TRAINING, "the number of sequences in a step, over all devices", type=whole(1, 2**20)
    )
    batch_tokens: int | None = declare(
        TRAINING, "the number of tokens in a step, in place of --batch-size", type=whole(1, 2**30)
    )
    micro_batch_size: int | None = declare(
        TRAINING,
        "the number of sequences in one forward pass (default: as many as fit in memory)",
        type=whole(1),
    )
    lr: float | None = declare(TRAINING, "learning rate (default: the recipe's)", type=positive)
    dropout: float | None = declare(TRAINING, "dropout rate (default: the recipe's)", type=RATE)
    seed: int | None = declare(
        TRAINING,
        "the seed of the first weights, the batches and dropout (default: 123)",
        type=whole(0, 2**32 - 1),
    )
    target_loss: float | None = declare(
        TRAINING, "stop once the validation loss is this low", type=positive
    )
    recipe: str | None = declare(
        TRAINING,
        "defaults for the other flags. modern learns the most in a given time (default: tuned)",
        OPTIMISED,
        choices=RECIPES,
    )
    optimizer: str | None = declare(
        TRAINING,
        "the optimizer of the blocks' matrices (default: the recipe's)",
        OPTIMISED,
        choices=("adamw", "muon"),
    )
    schedule: str | None = declare(
        TRAINING,
        "how the learning rate falls after the warm-up (default: the recipe's)",
        OPTIMISED,
        choices=("cosine", "linear", "constant"),
    )
    final_lr_share: float | None = declare(
        TRAINING,
        "the last learning rate, as a share of --lr (default: the recipe's)",
        OPTIMISED,
        type=SHARE,
    )
    warmup_steps: int | None = declare(
        TRAINING,
        "the steps over which the learning rate rises (default: a twentieth of the run)",
        OPTIMISED,
        type=whole(0),
    )
    weight_decay: float | None = declare(
        TRAINING,
        "how hard weights are pulled towards zero (default: the recipe's)",
        OPTIMISED,
        type=non_negative,
    )
    clip: float | None = declare(
        TRAINING,
        "shrink any gradient whose norm is larger than this. 0 means no limit (default: 1)",
        OPTIMISED,
        type=non_negative,
    )
    shift_windows: bool | None = declare(
        TRAINING, "cut the text at a new offset in each epoch", OPTIMISED, **ON_OR_OFF
    )
    share_spelling: bool | None = declare(
        TRAINING, "let tokens that are spelt alike learn from each other", OPTIMISED, **ON_OR_OFF
    )
    average_weights: bool | None = declare(
        TRAINING, "end with a running average of the weights", OPTIMISED, **ON_OR_OFF
    )
    soften: float | None = declare(
        TRAINING,
        "multiply the finished model's logits by this (default: the recipe's, or 1)",
        OPTIMISED,
        type=real(lambda value: 0 < value <= 1, "above 0 and at most 1"),
        metavar="FACTOR",
    )

    mask_on_the_fly: bool | None = speedup(
        "make the causal mask when it is needed, and store none (default: on)"
    )
    native_layers: bool | None = speedup("run each norm and GELU as one fused kernel (default: on)")
    fused_attention: bool | None = speedup(
        "use torch's fused attention kernel (default: where there is one)"
    )
    fast_dropout: bool | None = speedup(
        "make dropout's masks from fewer random numbers (default: on a CPU)"
    )
    pad_vocab: bool | None = speedup("pad the output layer to a multiple of 64 rows (default: on)")
    chunked_loss: bool | None = speedup(
        "compute the loss a chunk of tokens at a time (default: on, unless compiled)"
    )
    onednn: bool | None = speedup(
        "use the oneDNN library for a CPU's fp32 matmuls (default: where it is timed as faster)"
    )
    recompute_gelu: bool | None = speedup(
        "save memory by computing GELU again in backward (default: on a CPU)"
    )
    activation_checkpointing: bool | None = speedup(
        "save memory by computing each block again in backward (default: off)"
    )
    fused_optimizer: bool | None = speedup("run AdamW as one fused kernel (default: on)")
    pin_memory: bool | None = speedup(
        "send batches to the GPU without waiting for them (default: on CUDA)"
    )
    reuse_memory: bool | None = speedup(
        "keep freed memory for the next step (default: on a CPU under Linux)"
    )
    compile: bool | None = speedup("use torch.compile (default: on a GPU, if it should save time)")
    cuda_graphs: bool | None = speedup(
        "start all of a pass's kernels with one call (default: in 01, on an NVIDIA GPU)"
    )
    cast_frozen: bool | None = speedup("keep frozen matrices in 16 bits (default: with --lora)")
    share_prefix: bool | None = speedup(
        "compute an opening that records share only once (default: with --instructions)"
    )
    tuned_kernels: bool | None = speedup(
        "use the tuned forms in kernels/. Without them, the speed-ups run in the lesson's own "
        "forms (default: on)"
    )

    out: Path | None = output("the run folder (default: new, in runs/)", type=path, metavar="DIR")
    resume: bool = output("continue the run in --out, or start it if there is none yet", **SWITCH)
    force: bool = output("go on even if that replaces weights that another run needs", **SWITCH)
    allow_missing_edits: bool = output(
        "load weights even if the edits that they were trained with are missing", **SWITCH
    )
    eval_every: int | None = declare(
        OUTPUT,
        "the steps between evaluations. 0 means only at the end (default: a fifth of the run)",
        type=whole(0),
    )
    eval_tokens: int | None = declare(
        OUTPUT, "the most validation tokens to score. 0 means all (default: 65536)", type=whole(0)
    )
    task: str | None = declare(
        OUTPUT, "also score this task at each evaluation", choices=("lambada", "hellaswag")
    )
    task_data: str | None = declare(
        OUTPUT, "a file of that task's examples (default: download them)", metavar="FILE"
    )
    save_every: int | None = declare(
        OUTPUT,
        "the steps between checkpoints. 0 means only at the end (default: every five minutes)",
        type=whole(0),
    )
    keep_every: int | None = declare(
        OUTPUT, "also keep the weights after every so many steps, as step-N.pt", type=whole(0)
    )
    no_save: bool = output("write no checkpoint, as for a timing run", **SWITCH)
    prompt: str = output(
        "the start of the sample that is printed at the end", default="Every effort moves you"
    )
    sample_tokens: int = output(
        "the length of that sample, or of each sample answer", type=whole(0), default=40
    )
    profile: bool = output(
        "profile a few steps, and list the operators that took longest", **SWITCH
    )
    tensorboard: bool = output("also log to DIR/tensorboard", **SWITCH)
    wandb: bool = output("also log to Weights & Biases", **SWITCH)
    rank_timeout: float = declare(
        RANKS, "seconds to wait for another rank", DISTRIBUTED, 600, recorded=False, type=positive
    )

    @property
    def loop(self) -> Loop:
        return LOOPS[self.script]


def flag(name: str, on: bool = True) -> str:
    return f"--{'' if on else 'no-'}{name.replace('_', '-')}"
