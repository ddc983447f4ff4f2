"""What was asked for. Each flag of the training scripts is declared here, once.

To add a flag, add a field, with its help below it. The command line, config files, the Python API,
config.toml and --resume all take it from here, and your code reads it as `options.its_name`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..config import PRESETS, RECIPES
from .arguments import SEVERAL, fraction, non_negative, path, positive, real, whole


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
SPEED = "speed-ups (none changes the mathematics, and one with nothing to act on is left off)"
TEMPLATES = ("alpaca", "plain")  # text/chat/template.py spells them out
TASKS = ("lambada", "hellaswag")
LENGTH = real(lambda value: 0 < value <= 1e6, "above 0 and at most a million")
SHARE = real(lambda value: 0 <= value <= 1, "from 0 to 1")
RATE = real(lambda value: 0 <= value < 1, "at least 0 and below 1")


def declare(
    group: str, needs: str = "", default: Any = None, recorded: bool = True, **more: Any
) -> Any:
    """A flag that `needs` a field of Loop is offered only by the scripts that have it. A flag is
    `recorded` in config.toml, and kept on resume, unless it concerns only one call.

    `more` goes to argparse. A `bool` field is a switch, and a `bool | None` also has a --no- form.
    """
    about = {"group": group, "needs": needs, "recorded": recorded, "argparse": more}
    return field(default=default, metadata=about)


model = partial(declare, "model")
training = partial(declare, "training")
of_the_recipe = partial(declare, "training", needs="optimised")
speedup = partial(declare, SPEED, needs="optimised")
output = partial(declare, "output")
this_call = partial(declare, "output", recorded=False)
switch = partial(this_call, default=False)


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

    preset: str | None = model(type=str.lower, choices=PRESETS)
    """a named model size (default: tiny on a CPU, else one that suits the text and the GPU)"""
    n_layers: int | None = model(type=whole(1, 1000))
    """the number of transformer blocks (default: the preset's)"""
    emb_dim: int | None = model(type=whole(1, 2**16))
    """the model's width (default: the preset's)"""
    n_heads: int | None = model(type=whole(1))
    """the number of attention heads (default: the preset's). A .pth file may need it too"""
    tie_head: bool | None = model()
    """use one matrix as both the embedding and the output layer (default: the recipe's)"""
    arch: str | None = model(needs="optimised", choices=("gpt2", "qwen3"))
    """the book's blocks or Qwen3's (default: gpt2, but qwen3 in the modern recipe)"""
    context_length: int | None = model(type=whole(1, 2**20))
    """the number of tokens in a sequence (default: the preset's)"""
    init_from: str | None = model(metavar="MODEL")
    """fine-tune this model: a run folder, gpt2, a Hugging Face id or folder, or a .pth file"""
    lora: int | None = model(needs="optimised", type=whole(1, 4096), metavar="RANK")
    """freeze that model, and train LoRA adapters of this rank. Any that it has go on learning"""
    template: str | None = model(choices=TEMPLATES)
    """the chat template for --instructions (default: the model's own, else plain)"""
    edit: Path | Callable | None = model(type=path, metavar="FILE")
    """a Python file whose edit(model) changes the model"""
    tokenizer: str | None = model()
    """gpt2, bytes or a folder (default: gpt2, or the model's)"""
    vocab_size: int | None = model(type=whole(2))
    """learn a tokenizer of this size from the text. For files of token ids, the number of ids"""

    config: str | None = training(recorded=False, metavar="FILE")
    """read flags from this TOML file, such as a run's config.toml. The command line overrules it"""
    steps: int | None = training(type=whole(1))
    """the number of optimizer steps (default: the preset's, or three epochs if that is fewer)"""
    epochs: float | None = training(type=LENGTH)
    """the number of passes over the text, in place of --steps"""
    minutes: float | None = training(type=LENGTH)
    """train for this long, in place of --steps"""
    pace: Sequence[int] | None = training(type=whole(1), metavar="STEP", **SEVERAL)
    """you need not give this. A run of --minutes records here how it spread its learning rate's
    decay over the steps, so that its config.toml repeats it. A run of another length ignores it"""
    dry_run: bool = training(default=False, recorded=False)
    """take one step, evaluate and save, to see that everything works"""
    batch_size: int | None = training(type=whole(1, 2**20))
    """the sequences in a step, over all devices (default: the preset's, or more to fill a GPU)"""
    batch_tokens: int | None = training(type=whole(1, 2**30))
    """the tokens in a step, in place of --batch-size"""
    micro_batch_size: int | None = training(type=whole(1))
    """the sequences in one forward pass (default: as many as fit in memory). The batches stay the
    same, but rounding and dropout's masks do not"""
    lr: float | None = training(type=positive)
    """the learning rate (default: the recipe's)"""
    dropout: float | None = training(type=RATE)
    """the dropout rate (default: the recipe's)"""
    seed: int | None = training(type=whole(0, 2**32 - 1))
    """the seed of the first weights, the batches and dropout (default: 123)"""
    target_loss: float | None = training(type=positive)
    """stop at the first evaluation whose validation loss is this low"""
    recipe: str | None = of_the_recipe(choices=RECIPES)
    """defaults for the other flags. modern learns the most in a given time (default: tuned)"""
    optimizer: str | None = of_the_recipe(choices=("adamw", "muon"))
    """muon takes the blocks' matrices, and leaves the rest to AdamW (default: the recipe's)"""
    schedule: str | None = of_the_recipe(choices=("cosine", "linear", "constant"))
    """how the learning rate falls after the warm-up. linear first holds it for a fifth of the run
    (default: the recipe's)"""
    final_lr_share: float | None = of_the_recipe(type=SHARE)
    """the last learning rate, as a share of --lr (default: the recipe's)"""
    warmup_steps: int | None = of_the_recipe(type=whole(0))
    """the steps over which the learning rate rises (default: a twentieth of the run)"""
    weight_decay: float | None = of_the_recipe(type=non_negative)
    """how hard weights are pulled towards zero (default: the recipe's)"""
    clip: float | None = of_the_recipe(type=non_negative)
    """shrink any gradient whose norm is above this. 0 means no limit (default: the recipe's)"""
    shift_windows: bool | None = of_the_recipe()
    """cut the text at a new offset in each epoch (default: in the modern recipe)"""
    share_spelling: bool | None = of_the_recipe()
    """let tokens that are spelt alike learn from each other (default: the recipe's)"""
    teach_copying: bool | None = of_the_recipe()
    """start with heads that copy a recurring phrase, and plant such phrases in the batches
    (default: the recipe's)"""
    average_weights: bool | None = of_the_recipe()
    """end with a running average of the weights (default: the recipe's; off with --target-loss)"""
    soften: float | None = of_the_recipe(type=fraction, metavar="FACTOR")
    """multiply the finished model's logits by this (default: the recipe's; 1 with --target-loss)"""
    rank_timeout: float = training(needs="distributed", recorded=False, default=600, type=positive)
    """the seconds to wait for another rank"""

    mask_on_the_fly: bool | None = speedup()
    """make the causal mask when it is needed, and store none (default: on)"""
    native_layers: bool | None = speedup()
    """run each norm and GELU as one fused kernel (default: on)"""
    fused_attention: bool | None = speedup()
    """use torch's fused attention (default: where a trial finds a kernel for forward and backward.
    With dropout, only on CUDA. For bf16 on a CPU, unless it is timed as slower)"""
    fast_dropout: bool | None = speedup()
    """make dropout's masks from fewer random numbers (default: on a CPU)"""
    pad_vocab: bool | None = speedup()
    """pad the output layer to a multiple of 64 rows (default: on)"""
    chunked_loss: bool | None = speedup()
    """compute the loss a chunk of tokens at a time (default: on)"""
    onednn: bool | None = speedup()
    """use the oneDNN library for a CPU's fp32 matmuls (default: where it is timed as faster)"""
    recompute_gelu: bool | None = speedup()
    """save memory by computing GELU again in backward (default: on a CPU, but not with --lora,
    --compile or --activation-checkpointing)"""
    activation_checkpointing: bool | None = speedup()
    """save memory by computing each block again in backward (default: off)"""
    fused_optimizer: bool | None = speedup()
    """run AdamW as one fused kernel (default: on, but not for fp16 on MPS)"""
    pin_memory: bool | None = speedup()
    """send batches to the GPU without waiting for them (default: on CUDA)"""
    reuse_memory: bool | None = speedup()
    """keep freed memory for the next step (default: on a CPU under Linux, but not in 03 or with
    --activation-checkpointing)"""
    compile: bool | None = speedup()
    """compile the blocks and the loss (default: on a GPU, if it should save time)"""
    cuda_graphs: bool | None = speedup()
    """start all of a pass's kernels with one call (default: in 01 on an NVIDIA GPU, if a step is
    one pass, takes under half of the memory and recomputes nothing. Records also need --lora)"""
    cast_frozen: bool | None = speedup()
    """keep frozen matrices in 16 bits (default: with --lora in bf16 or fp16, but not in 03)"""
    share_prefix: bool | None = speedup()
    """compute an opening that records share only once (default: with --instructions on a CPU, but
    not in 03 or with dropout, --compile or --activation-checkpointing)"""
    tuned_kernels: bool | None = speedup()
    """use the tuned forms in kernels/ (default: on). Without them, the speed-ups run in the
    lesson's own forms, and --onednn, --fast-dropout and --share-prefix are off by default"""

    out: Path | None = this_call(type=path, metavar="DIR")
    """the run folder (default: new, in runs/)"""
    resume: bool = switch()
    """continue the run in --out, or start it if there is none yet"""
    force: bool = switch()
    """go on even if that replaces weights that another run needs, such as a LoRA run's base"""
    allow_missing_edits: bool = switch()
    """load weights even if the edits that they were trained with are missing"""
    eval_every: int | None = output(type=whole(0))
    """the steps between evaluations. 0 means only at the end (default: a fifth of the run, from 10
    to 500)"""
    eval_tokens: int | None = output(type=whole(0))
    """the most validation tokens to score, spread evenly. 0 means all (default: 65536)"""
    score_halves: bool | None = output()
    """at the end, also score each half of the validation text, as experiment.py needs"""
    task: str | None = output(choices=TASKS)
    """also score this task at each evaluation"""
    task_data: str | None = output(metavar="FILE")
    """a file of that task's examples (default: download them)"""
    save_every: int | None = output(type=whole(0))
    """the steps between checkpoints. 0 means only at the end (default: every five minutes)"""
    keep_every: int | None = output(type=whole(0))
    """also keep the weights after every so many steps, as step-N.pt"""
    no_save: bool = switch()
    """write no checkpoint, as for a timing run"""
    prompt: str = this_call(default="Every effort moves you")
    """the start of the sample that is printed at the end"""
    sample_tokens: int = this_call(type=whole(0), default=40)
    """the length of that sample, or of each sample answer"""
    profile: bool = switch()
    """write trace.json for three steps, and list the operators that took longest"""
    tensorboard: bool = switch()
    """also log to DIR/tensorboard. It needs the tensorboard package"""
    wandb: bool = switch()
    """also log to Weights & Biases. It needs the wandb package, and obeys its WANDB_ variables"""

    @property
    def loop(self) -> Loop:
        return LOOPS[self.script]


def flag(name: str, on: bool = True) -> str:
    return f"--{'' if on else 'no-'}{name.replace('_', '-')}"
