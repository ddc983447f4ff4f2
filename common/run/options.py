"""The command line of the training scripts. A flag left out stays None until plan.py fills it."""

from argparse import BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path

from ..config import PRESETS, RECIPES
from ..support.errors import UserError
from .arguments import Parser, add_device_options, encoding, non_negative, positive, real, whole

DESCRIPTIONS = {
    "orig": "Train a GPT by the book's recipe: fp32 and hand-written layers.",
    "train": "Train a GPT on one device, with every optimisation that pays there.",
    "ddp": "Train a GPT on several devices, one process each.",
}
SPEEDUP_HELP = {
    "mask_on_the_fly": "store no causal mask (default: on)",
    "native_layers": "torch's LayerNorm and GELU kernels (default: on)",
    "fused_attention": "scaled_dot_product_attention (default: on, but for bf16 on an AMD CPU)",
    "fast_dropout": "four dropout decisions from each random draw (default: on a CPU)",
    "pad_vocab": "pad the output layer to a multiple of 64 rows (default: on)",
    "chunked_loss": "never hold all the logits (default: on, unless compiled on a GPU with room)",
    "onednn": "fp32 matmuls by oneDNN, not MKL (default: on AMD CPUs)",
    "recompute_gelu": "redo GELU in backward, to save memory (default: on a CPU)",
    "activation_checkpointing": "recompute each block in backward, to save memory (default: off)",
    "fused_optimizer": "AdamW as one kernel (default: on)",
    "pin_memory": "asynchronous copies from pinned memory (default: on CUDA)",
    "reuse_memory": "keep freed memory for the next step (default: on a CPU under Linux)",
    "compile": "torch.compile (default: for long runs on recent GPUs)",
}


def parse_options(script: str, argv: Sequence[str] | None = None) -> Namespace:
    """`script` is orig, train or ddp. The options that one lacks hold the values it works by."""
    args = build_parser("ddp").parse_args([])
    if script == "orig":
        vars(args).update(dict.fromkeys(SPEEDUP_HELP, False), recipe="book", optimizer="adamw")
    build_parser(script).parse_args(argv, args)
    args.script = script
    if script == "orig":
        args.precision = "fp32"
    _refuse_conflicts(args)
    return args


def build_parser(script: str, prog: str | None = None) -> Parser:
    parser = Parser(DESCRIPTIONS[script], prog)
    _add_model_and_data(parser)
    _add_training(parser, book=script == "orig")
    if script == "orig":
        add_device_options(parser, ("auto", "fp32"))
    else:
        add_device_options(parser)
        speed = parser.add_argument_group("speed-ups (none changes the mathematics)")
        for name, text in SPEEDUP_HELP.items():
            speed.add_argument(flag(name), action=BooleanOptionalAction, help=text)
    _add_output(parser)
    if script == "ddp":
        parser.add_argument_group("several ranks").add_argument(
            "--rank-timeout", type=positive, default=600, help="seconds to wait for another rank"
        )
    return parser


def flag(name: str, on: bool = True) -> str:
    return f"--{'' if on else 'no-'}{name.replace('_', '-')}"


def _add_model_and_data(parser: Parser) -> None:
    add = parser.add_argument_group("model and data").add_argument
    add("--preset", type=str.lower, choices=PRESETS, help="model size (default: suits the device)")
    add("--init-from", metavar="MODEL", help="fine-tune a run folder, gpt2, Hub id or .pth file")
    add("--n-heads", type=whole(1), help="of a .pth file (default: GPT-2's, at GPT-2's widths)")
    add("--context-length", type=whole(1, 2**20), help="tokens a sequence (default: the preset's)")
    add(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files, folders, URLs, middlemarch, the-verdict or tinyshakespeare "
        "(default: Python's language reference)",
    )
    add("--encoding", type=encoding, help="of files with no byte-order mark (default: utf-8)")
    add("--tokenizer", help="gpt2, bytes or a folder (default: gpt2, or the loaded model's)")


def _add_training(parser: Parser, book: bool) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--steps", type=whole(1), help="optimizer steps (default: the preset's, to 3 epochs)")
    add("--epochs", type=positive, help="passes over the training text, instead of --steps")
    add("--dry-run", action="store_true", help="one step of everything")
    add("--batch-size", type=whole(1, 2**20), help="sequences a step, in all (default: preset's)")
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
    add("--micro-batch-size", type=whole(1), help="sequences a forward pass (default: what fits)")
    add("--optimizer", choices=("adamw", "muon"), help="for the blocks' matrices (default: adamw)")
    add("--recipe", choices=RECIPES, help="initialisation, schedule, decay (default: tuned)")
    add("--warmup-steps", type=whole(0), help="of the learning rate (default: steps / 20)")
    add("--weight-decay", type=non_negative, help="AdamW's (default: 0.1)")
    add("--clip", type=non_negative, help="largest gradient norm; 0 for no clipping (default: 1)")


def _add_output(parser: Parser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue in --out, or start there if it is new")
    add("--eval-every", type=whole(0), help="in steps; 0 for the end only (default: steps / 5)")
    add("--eval-tokens", type=whole(0), help="most tokens to score; 0 for all (default: 65536)")
    add("--save-every", type=whole(0), help="in steps; 0 for the end only (default: each 5 min)")
    add("--no-save", action="store_true", help="write no checkpoint, as for a timing run")
    add("--prompt", default="Every effort moves you", help="start of the closing sample")
    add("--sample-tokens", type=whole(0), default=40, help="length of that sample")
    add("--profile", action="store_true", help="trace a few steps; list the costliest operators")
    add("--tensorboard", action="store_true", help="also log to DIR/tensorboard")


def _refuse_conflicts(args: Namespace) -> None:
    conflicts = {
        "Give --steps or --epochs, not both.": args.steps and args.epochs,
        "--init-from sets the model's size: leave out --preset.": args.init_from and args.preset,
        "--n-heads describes an --init-from file: add that.": args.n_heads and not args.init_from,
        "--resume needs --out, the run folder to continue.": args.resume and not args.out,
        "--dry-run starts afresh: leave out --resume.": args.resume and args.dry_run,
        "--no-save contradicts --resume and --save-every: leave it out.": args.no_save
        and (args.resume or args.save_every),
    }
    if found := [message for message, applies in conflicts.items() if applies]:
        raise UserError(" ".join(found))
