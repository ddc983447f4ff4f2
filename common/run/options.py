"""The command line of the training scripts. A flag that was left out is None."""

from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path

from ..config import PRESETS, RECIPES
from ..support.errors import UserError
from ..text.request import add_data_options
from .arguments import Parser, add_device_options, non_negative, path, positive, real, whole
from .config_file import read_config

DESCRIPTIONS = {
    "orig": "Train a GPT by the book's recipe: fp32 and hand-written layers.",
    "train": "Train a GPT on one device, with every optimisation that pays there.",
    "ddp": "Train a GPT on several devices, one process each.",
    "fsdp": "Train a GPT on several devices, each holding a share of the model.",
}
SPEEDUP_HELP = {
    "mask_on_the_fly": "store no causal mask (default: on)",
    "native_layers": "a kernel for each norm and for GELU (default: on)",
    "fused_attention": "scaled_dot_product_attention (default: where the device has it)",
    "fast_dropout": "four dropout decisions from each random draw (default: on a CPU)",
    "pad_vocab": "pad the output layer to a multiple of 64 rows (default: on)",
    "chunked_loss": "never hold all the logits (default: on, unless compiled on a GPU with room)",
    "onednn": "fp32 matmuls by oneDNN (default: where a short timing finds it faster)",
    "recompute_gelu": "redo GELU in backward, to save memory (default: on a CPU)",
    "activation_checkpointing": "recompute each block in backward, to save memory (default: off)",
    "fused_optimizer": "AdamW as one kernel (default: on)",
    "pin_memory": "asynchronous copies from pinned memory (default: on CUDA)",
    "reuse_memory": "keep freed memory for the next step (default: on a CPU under Linux)",
    "compile": "torch.compile (default: on a GPU, if it should save more time than it takes)",
    "cuda_graphs": "launch a whole pass with one call (default: in 01 on an NVIDIA GPU with room)",
}
SHAPE = ("n_layers", "emb_dim", "tie_head", "arch")
# Flags that say one thing in different ways. Giving one overrules a file's value for the others.
RIVALS = (
    ("steps", "epochs", "minutes"),
    ("batch_size", "batch_tokens"),
    ("tokenizer", "vocab_size"),
)


def parse_options(script: str, argv: Sequence[str] | None = None) -> Namespace:
    """`script` is orig, train, ddp or fsdp."""
    return read_flags(build_parser(script), script, argv)


def read_flags(parser: Parser, script: str, argv: Sequence[str] | None) -> Namespace:
    """The command line, over --config, over the values that `script` works by."""
    given = given_flags(parser, argv)
    if "config" in given:
        given = under(given, given_flags(parser, read_config(given["config"], parser)))
    defaults = vars(build_parser("ddp").parse_args([])) | vars(parser.parse_args([]))
    values = defaults | given | {"script": script, "keywords": False}
    values["precision_given"] = "precision" in given  # `auto` is also a choice
    if script == "orig":
        values |= dict.fromkeys(SPEEDUP_HELP, False)
        values |= {"recipe": "book", "optimizer": "adamw", "precision": "fp32"}
    args = Namespace(**values)
    _refuse_conflicts(args)
    return args


def given_flags(parser: Parser, argv: Sequence[str] | None) -> dict:
    blank = Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    return {k: v for k, v in vars(parser.parse_args(argv, blank)).items() if v is not None}


def flags_in(file: Path) -> dict:
    parser = build_parser("ddp")
    return given_flags(parser, read_config(str(file), parser))


def under(given: dict, fallback: dict) -> dict:
    """`given`, and whatever of `fallback` it does not overrule."""
    overruled = {name for names in RIVALS if given.keys() & names for name in names}
    if "init_from" in given:
        overruled |= {"preset", "n_heads", "vocab_size", *SHAPE}
    if "preset" in given:
        overruled |= {"init_from", "n_layers", "emb_dim", "n_heads"}
    return {k: v for k, v in fallback.items() if k not in overruled} | given


def fill(args: Namespace, values: dict) -> Namespace:
    """A copy in which the flags that were left out have these values."""
    left_out = {k: v for k, v in values.items() if getattr(args, k, None) is None}
    return Namespace(**vars(args) | left_out)


def build_parser(script: str, prog: str | None = None) -> Parser:
    parser, book = Parser(DESCRIPTIONS[script], prog), script == "orig"
    _add_model(parser, book)
    add_data_options(parser)
    _add_training(parser, book)
    if book:
        add_device_options(parser, ("auto", "fp32"))
    else:
        add_device_options(parser)
        speed = parser.add_argument_group("speed-ups (none changes the mathematics)")
        for name, text in SPEEDUP_HELP.items():
            speed.add_argument(flag(name), action=BooleanOptionalAction, help=text)
    _add_output(parser)
    if script in ("ddp", "fsdp"):
        parser.add_argument_group("several ranks").add_argument(
            "--rank-timeout", type=positive, default=600, help="seconds to wait for another rank"
        )
    return parser


def flag(name: str, on: bool = True) -> str:
    return f"--{'' if on else 'no-'}{name.replace('_', '-')}"


def _add_model(parser: Parser, book: bool) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--preset", type=str.lower, choices=PRESETS, help="size (default: suits text and device)")
    add("--n-layers", type=whole(1, 1000), help="transformer blocks (default: the preset's)")
    add("--emb-dim", type=whole(1, 2**16), help="the width (default: the preset's)")
    add(
        "--n-heads", type=whole(1), help="attention heads, also of a .pth file given to --init-from"
    )
    add("--tie-head", action=BooleanOptionalAction, help="one matrix as embedding and output layer")
    if not book:
        add("--arch", choices=("gpt2", "qwen3"), help="(default: gpt2, or the recipe's)")
    add("--context-length", type=whole(1, 2**20), help="tokens a sequence (default: the preset's)")
    add("--init-from", metavar="MODEL", help="fine-tune a run folder, gpt2, Hub id or .pth file")
    add("--tokenizer", help="gpt2, bytes or a folder (default: gpt2, or the loaded model's)")
    add("--vocab-size", type=whole(257, 2**16), help="learn a tokenizer from the training text")


def _add_training(parser: Parser, book: bool) -> None:
    add = parser.add_argument_group("training").add_argument
    length = real(lambda value: 0 < value <= 1e6, "above 0 and at most a million")
    share = real(lambda value: 0 <= value <= 1, "from 0 to 1")
    add("--config", metavar="FILE", help="flags from a TOML file; the command line overrules it")
    add("--steps", type=whole(1), help="optimizer steps (default: the preset's, or fewer)")
    add("--epochs", type=length, help="passes over the training text, instead of --steps")
    add("--minutes", type=length, help="of training, instead of --steps")
    add("--dry-run", action="store_true", help="one step of everything")
    add("--batch-size", type=whole(1, 2**20), help="sequences a step, over all ranks")
    add("--batch-tokens", type=whole(1, 2**30), help="tokens a step, instead of --batch-size")
    add("--micro-batch-size", type=whole(1), help="sequences a forward pass (default: what fits)")
    add("--lr", type=positive, help=f"learning rate (default: {'5e-4' if book else 'by preset'})")
    add(
        "--dropout",
        type=real(lambda rate: 0 <= rate < 1, "at least 0 and below 1"),
        help=f"dropout rate (default: {'0.1' if book else '0, or 0.1 when fine-tuning'})",
    )
    add("--seed", type=whole(0, 2**32 - 1), help="of weights, batches and dropout (default: 123)")
    add("--target-loss", type=positive, help="stop once the validation loss is this low")
    if book:
        return
    add("--recipe", choices=RECIPES, help="modern is the best model for the time (default: tuned)")
    add("--optimizer", choices=("adamw", "muon"), help="for the blocks' matrices (default: adamw)")
    add("--schedule", choices=("cosine", "linear", "constant"), help="of the learning rate")
    add("--final-lr-share", type=share, help="the last rate, as a share of --lr (default: 0.1)")
    add("--warmup-steps", type=whole(0), help="of the learning rate (default: steps / 20)")
    add("--weight-decay", type=non_negative, help="(default: 0.1)")
    add("--clip", type=non_negative, help="largest gradient norm; 0 for no clipping (default: 1)")
    add("--shift-windows", action=BooleanOptionalAction, help="a new offset in each epoch")


def _add_output(parser: Parser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--out", type=path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue in --out, or start there if it is new")
    add("--eval-every", type=whole(0), help="in steps; 0 for the end only (default: steps / 5)")
    add("--eval-tokens", type=whole(0), help="most tokens to score; 0 for all (default: 65536)")
    add("--task", choices=("lambada", "hellaswag"), help="also score this at each evaluation")
    add("--task-data", metavar="FILE", help="its examples (default: from the Hub)")
    add("--save-every", type=whole(0), help="in steps; 0 for the end only (default: each 5 min)")
    add("--keep-every", type=whole(0), help="keep the weights as step-N.pt (default: never)")
    add("--no-save", action="store_true", help="write no checkpoint, as for a timing run")
    add("--prompt", default="Every effort moves you", help="start of the closing sample")
    add("--sample-tokens", type=whole(0), default=40, help="length of that sample")
    add("--profile", action="store_true", help="trace a few steps; list the costliest operators")
    add("--tensorboard", action="store_true", help="also log to DIR/tensorboard")
    add("--wandb", action="store_true", help="also log to Weights & Biases")


def _refuse_conflicts(args: Namespace) -> None:
    def given(*names: str) -> list[str]:
        return [flag(name) for name in names if getattr(args, name) is not None]

    sizes = given("preset", "vocab_size", *SHAPE) if args.init_from else []
    conflicts = {
        f"Give {' or '.join(given(*names)[:2])}, not both.": given(*names)[1:] for names in RIVALS
    } | {
        f"--init-from sets the model's size: leave out {' and '.join(sizes)}.": sizes,
        "--task-data needs --task.": args.task_data and not args.task and not args.resume,
        "--resume needs --out, the run folder to continue.": args.resume and not args.out,
        "--dry-run starts afresh: leave out --resume.": args.resume and args.dry_run,
        "--no-save contradicts --resume, --save-every and --keep-every: leave it out.": (
            args.no_save and (args.resume or args.save_every or args.keep_every)
        ),
    }
    if found := [message for message, applies in conflicts.items() if applies]:
        raise UserError(" ".join(found))
