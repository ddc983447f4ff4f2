"""What was asked for. Each flag of the training scripts is declared here, once.

To add a flag, add a field. The command line, config files, the Python API, config.toml and
--resume all take it from here, and your code reads it as `options.its_name`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..config import PRESETS, RECIPES
from .arguments import fraction, non_negative, path, positive, real, whole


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
SPEED = "speed-ups (none changes the mathematics)"
TEMPLATES = ("alpaca", "plain")  # text/chat/template.py spells them out
LENGTH = real(lambda value: 0 < value <= 1e6, "above 0 and at most a million")
SHARE = real(lambda value: 0 <= value <= 1, "from 0 to 1")
RATE = real(lambda value: 0 <= value < 1, "at least 0 and below 1")


def declare(
    group: str, help: str, needs: str = "", default: Any = None, recorded: bool = True, **more: Any
) -> Any:
    """A flag that `needs` a field of Loop is offered only by the scripts that have it. A flag is
    `recorded` in config.toml, and kept on resume, unless it concerns only one call.

    `more` goes to argparse. A `bool` field is a switch, and a `bool | None` also has a --no- form.
    """
    about = {"group": group, "needs": needs, "recorded": recorded}
    return field(default=default, metadata=about | {"argparse": more | {"help": help}})


model = partial(declare, "model")
training = partial(declare, "training")
of_the_recipe = partial(declare, "training", needs="optimised")
speedup = partial(declare, SPEED, needs="optimised")
output = partial(declare, "output")
this_call = partial(declare, "output", recorded=False)
switch = partial(this_call, default=False)
several_ranks = partial(declare, "several ranks", needs="distributed", recorded=False)


@dataclass(frozen=True)
class Options:
    """None means that the flag was left out. planning/ then chooses a value."""

    script: str = "train"
    from_python: bool = False  # these came from gptspeed.train, and not from a command line

    # Other commands take these too, so text/request.py and arguments.py declare their flags.
    data: Sequence[str] | None = None
    instructions: Sequence[str] | None = None
    prompt_field: Sequence[str] | None = None
    answer_field: str | None = None
    system: str | None = None
    encoding: str | None = None
    text_field: Sequence[str] | None = None
    max_tokens: int | None = None
    val_data: Sequence[str] | None = None
    val_tokens: int | None = None
    device: str = "auto"
    precision: str | None = None

    preset: str | None = model(
        "a named model size (default: one that suits the text and the device)",
        type=str.lower,
        choices=PRESETS,
    )
    n_layers: int | None = model(
        "the number of transformer blocks (default: the preset's)", type=whole(1, 1000)
    )
    emb_dim: int | None = model("the model's width (default: the preset's)", type=whole(1, 2**16))
    n_heads: int | None = model(
        "the number of attention heads. A .pth file does not record it, so it may need this too",
        type=whole(1),
    )
    tie_head: bool | None = model("use one matrix as both the embedding and the output layer")
    arch: str | None = model(
        "the book's blocks or Qwen3's (default: gpt2, but qwen3 in the modern recipe)",
        needs="optimised",
        choices=("gpt2", "qwen3"),
    )
    context_length: int | None = model(
        "the number of tokens in a sequence (default: the preset's)", type=whole(1, 2**20)
    )
    init_from: str | None = model(
        "fine-tune this model: a run folder, gpt2, a Hugging Face id or folder, or a .pth file",
        metavar="MODEL",
    )
    lora: int | None = model(
        "freeze the model of --init-from, and train LoRA adapters of this rank",
        needs="optimised",
        type=whole(1, 4096),
        metavar="RANK",
    )
    template: str | None = model(
        "the chat template for --instructions (default: the model's own, else plain)",
        choices=TEMPLATES,
    )
    edit: Path | Callable | None = model(
        "a Python file whose edit(model) changes the model", type=path, metavar="FILE"
    )
    tokenizer: str | None = model("gpt2, bytes or a folder (default: gpt2, or the model's)")
    vocab_size: int | None = model(
        "learn a tokenizer of this size from the text. For files of token ids, the number of ids",
        type=whole(2),
    )

    config: str | None = training(
        "read flags from this TOML file. The command line overrules it",
        recorded=False,
        metavar="FILE",
    )
    steps: int | None = training(
        "the number of optimizer steps (default: the preset's, or fewer on a short text)",
        type=whole(1),
    )
    epochs: float | None = training(
        "the number of passes over the text, in place of --steps", type=LENGTH
    )
    minutes: float | None = training("train for this long, in place of --steps", type=LENGTH)
    pace: Sequence[int] | None = training(
        "you need not give this. A run of --minutes records here how it spread its learning "
        "rate's decay over the steps, so that its config.toml repeats it exactly",
        type=whole(1),
        nargs="+",
        action="extend",
        metavar="STEP",
    )
    dry_run: bool = training(
        "take one step, evaluate and save, to see that everything works",
        default=False,
        recorded=False,
    )
    batch_size: int | None = training(
        "the number of sequences in a step, over all devices", type=whole(1, 2**20)
    )
    batch_tokens: int | None = training(
        "the number of tokens in a step, in place of --batch-size", type=whole(1, 2**30)
    )
    micro_batch_size: int | None = training(
        "the number of sequences in one forward pass (default: as many as fit in memory)",
        type=whole(1),
    )
    lr: float | None = training("learning rate (default: the recipe's)", type=positive)
    dropout: float | None = training("dropout rate (default: the recipe's)", type=RATE)
    seed: int | None = training(
        "the seed of the first weights, the batches and dropout (default: 123)",
        type=whole(0, 2**32 - 1),
    )
    target_loss: float | None = training("stop once the validation loss is this low", type=positive)
    recipe: str | None = of_the_recipe(
        "defaults for the other flags. modern learns the most in a given time (default: tuned)",
        choices=RECIPES,
    )
    optimizer: str | None = of_the_recipe(
        "the optimizer of the blocks' matrices (default: the recipe's)", choices=("adamw", "muon")
    )
    schedule: str | None = of_the_recipe(
        "how the learning rate falls after the warm-up (default: the recipe's)",
        choices=("cosine", "linear", "constant"),
    )
    final_lr_share: float | None = of_the_recipe(
        "the last learning rate, as a share of --lr (default: the recipe's)", type=SHARE
    )
    warmup_steps: int | None = of_the_recipe(
        "the steps over which the learning rate rises (default: a twentieth of the run)",
        type=whole(0),
    )
    weight_decay: float | None = of_the_recipe(
        "how hard weights are pulled towards zero (default: the recipe's)", type=non_negative
    )
    clip: float | None = of_the_recipe(
        "shrink any gradient whose norm is larger than this. 0 means no limit (default: 1)",
        type=non_negative,
    )
    shift_windows: bool | None = of_the_recipe("cut the text at a new offset in each epoch")
    share_spelling: bool | None = of_the_recipe(
        "let tokens that are spelt alike learn from each other"
    )
    average_weights: bool | None = of_the_recipe("end with a running average of the weights")
    soften: float | None = of_the_recipe(
        "multiply the finished model's logits by this (default: the recipe's, or 1)",
        type=fraction,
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
        "compute the loss a chunk of tokens at a time (default: on)"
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
    compile: bool | None = speedup("compile the blocks (default: on a GPU, if it should save time)")
    cuda_graphs: bool | None = speedup(
        "start all of a pass's kernels with one call (default: in 01, on an NVIDIA GPU)"
    )
    cast_frozen: bool | None = speedup("keep frozen matrices in 16 bits (default: with --lora)")
    share_prefix: bool | None = speedup(
        "compute an opening that records share only once (default: with --instructions, on a CPU)"
    )
    tuned_kernels: bool | None = speedup(
        "use the tuned forms in kernels/. Without them, the speed-ups run in the lesson's own "
        "forms (default: on)"
    )

    out: Path | None = this_call(
        "the run folder (default: new, in runs/)", type=path, metavar="DIR"
    )
    resume: bool = switch("continue the run in --out, or start it if there is none yet")
    force: bool = switch("go on even if that replaces weights that another run needs")
    allow_missing_edits: bool = switch(
        "load weights even if the edits that they were trained with are missing"
    )
    eval_every: int | None = output(
        "the steps between evaluations. 0 means only at the end (default: a fifth of the run)",
        type=whole(0),
    )
    eval_tokens: int | None = output(
        "the most validation tokens to score. 0 means all (default: 65536)", type=whole(0)
    )
    score_halves: bool | None = output(
        "at the end, also score each half of the validation text, as experiment.py needs"
    )
    task: str | None = output(
        "also score this task at each evaluation", choices=("lambada", "hellaswag")
    )
    task_data: str | None = output(
        "a file of that task's examples (default: download them)", metavar="FILE"
    )
    save_every: int | None = output(
        "the steps between checkpoints. 0 means only at the end (default: every five minutes)",
        type=whole(0),
    )
    keep_every: int | None = output(
        "also keep the weights after every so many steps, as step-N.pt", type=whole(0)
    )
    no_save: bool = switch("write no checkpoint, as for a timing run")
    prompt: str = this_call(
        "the start of the sample that is printed at the end", default="Every effort moves you"
    )
    sample_tokens: int = this_call(
        "the length of that sample, or of each sample answer", type=whole(0), default=40
    )
    profile: bool = switch("profile a few steps, and list the operators that took longest")
    tensorboard: bool = switch("also log to DIR/tensorboard")
    wandb: bool = switch("also log to Weights & Biases")
    rank_timeout: float = several_ranks(
        "seconds to wait for another rank", default=600, type=positive
    )

    @property
    def loop(self) -> Loop:
        return LOOPS[self.script]


def flag(name: str, on: bool = True) -> str:
    return f"--{'' if on else 'no-'}{name.replace('_', '-')}"
