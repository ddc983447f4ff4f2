"""From a command line, and any config file that it names, to Options."""

import ast
import inspect
from argparse import SUPPRESS, Action, BooleanOptionalAction, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..config import PRECISIONS, Speedups
from ..support.errors import UserError, quoted
from ..text.request import add_data_options
from .arguments import Parser, add_device_options
from .config_file import read_config
from .options import LOOPS, Options, flag

Flags = dict[str, Any]  # the flags that were given, under the names of Options' fields

DESCRIPTIONS = {
    "orig": "Train a GPT by the book's recipe: fp32 and hand-written layers.",
    "train": "Train a GPT on one device, with every optimisation that pays there.",
    "ddp": "Train a GPT on several devices, one process each.",
    "fsdp": "Train a GPT on several devices, each holding a share of the model.",
}
EVERYDAY = (  # the flags that --help shows
    *("data", "instructions", "device", "precision", "preset", "context_length", "init_from"),
    *("lora", "edit", "config", "steps", "epochs", "minutes", "dry_run", "batch_size", "lr"),
    *("recipe", "compile", "out", "resume"),
)
SWITCHES: dict = {bool: {"action": "store_true"}, bool | None: {"action": BooleanOptionalAction}}
SHAPE = ("n_layers", "emb_dim", "tie_head", "arch")
# Flags that say one thing in different ways. Giving one overrules a file's value for the others.
RIVALS = (
    ("steps", "epochs", "minutes"),
    ("batch_size", "batch_tokens"),
    ("tokenizer", "vocab_size"),
    ("data", "instructions"),
)
NEEDS = {"lora": "init_from", "task_data": "task"}  # a flag, and one without which it cannot act
NEEDS |= dict.fromkeys(("template", "prompt_field", "answer_field", "system"), "instructions")


def parse_options(script: str, argv: Sequence[str] | None = None) -> Options:
    """`script` is orig, train, ddp or fsdp."""
    parser = build_parser(script)
    return options_from(given_flags(parser, argv), parser, script)


def options_from(given: Flags, parser: Parser, script: str) -> Options:
    """The flags that were given, over those of --config, over the values that `script` works by."""
    given = given | with_config(given, parser)
    if not LOOPS[script].optimised:
        given |= {f.name: False for f in fields(Speedups)}
        given |= {"recipe": "book", "optimizer": "adamw", "precision": "fp32"}
    known = {f.name for f in fields(Options)}  # a command such as plan.py has flags of its own
    options = Options(script, **{name: value for name, value in given.items() if name in known})
    if message := " ".join(_conflicts(options)):
        raise UserError(message)
    return options


def with_config(given: Flags, parser: Parser) -> Flags:
    """A copy in which the flags of any config file stand in place of its name."""
    if "config" in given:
        in_file = given_flags(parser, read_config(given["config"], parser))
        given = under(given, without_edit(in_file, given.get("edit"), given["config"]))
    return {name: value for name, value in given.items() if name != "config"}


def build_parser(script: str, prog: str | None = None) -> Parser:
    parser = Parser(DESCRIPTIONS[script], prog)
    add_data_options(parser)
    add_device_options(parser, PRECISIONS if LOOPS[script].optimised else ("auto", "fp32"))
    group = cache(parser.add_argument_group)  # one for each title
    for f in fields(Options):
        if f.metadata and getattr(LOOPS[script], f.metadata["needs"], True):
            how = {"default": f.default} | SWITCHES.get(f.type, {}) | f.metadata["argparse"]
            how["help"] = help_texts().get(f.name, "")
            group(f.metadata["group"]).add_argument(flag(f.name), **how)
    _shorten_help(parser)
    return parser


@cache
def help_texts() -> dict[str, str]:
    """The text below each field of Options. Python keeps none, so it is read from the source."""
    [options] = ast.parse(inspect.getsource(Options)).body
    return {
        ast.unparse(line.target): " ".join(ast.literal_eval(below.value).split())
        for line, below in pairwise(ast.iter_child_nodes(options))
        if isinstance(line, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _shorten_help(parser: Parser) -> None:
    rare = {a: a.help for a in parser._actions if a.dest not in ("help", *EVERYDAY)}
    for action in rare:
        action.help = SUPPRESS

    class ShowAll(Action):
        def __call__(self, *_: object, **__: object) -> None:
            for action, text in rare.items():
                action.help = text
            parser.epilog = None
            parser.print_help()
            parser.exit()

    parser.add_argument("--help-all", action=ShowAll, nargs=0, dest=SUPPRESS, help="show all flags")
    parser.epilog = f"These are the flags that most runs need. --help-all shows {len(rare)} more."


def given_flags(parser: Parser, argv: Sequence[str] | None) -> Flags:
    blank = Namespace(**dict.fromkeys(action.dest for action in parser._actions))
    return {k: v for k, v in vars(parser.parse_args(argv, blank)).items() if v is not None}


def flags_in(file: Path) -> Flags:
    parser = build_parser("ddp")
    return given_flags(parser, read_config(str(file), parser))


def without_edit(in_file: Flags, given_edit: object, file: object) -> Flags:
    """A file may come from anyone, so the code that it names runs only if the command names it."""
    if "edit" in in_file and given_edit is None:
        raise UserError(
            f"{file} is for an edited model, and an edit runs only if the command itself names "
            f"it. Add {quoted('--edit', in_file['edit'])}, or delete that line of the file."
        )
    return {name: value for name, value in in_file.items() if name != "edit"}


def under(given: Flags, fallback: Flags) -> Flags:
    """`given`, and whatever of `fallback` it does not overrule."""
    overruled = {name for names in RIVALS if given.keys() & names for name in names}
    if "init_from" in given:
        overruled |= {"preset", "n_heads", "vocab_size", *SHAPE}
    if "preset" in given:
        overruled |= {"init_from", "n_layers", "emb_dim", "n_heads"}
    return {k: v for k, v in fallback.items() if k not in overruled} | given


def _conflicts(options: Options) -> Iterator[str]:
    def given(*names: str) -> list[str]:
        return [flag(name) for name in names if getattr(options, name) is not None]

    for rivals in (given(*names) for names in RIVALS):
        if len(rivals) > 1:
            yield f"Give {rivals[0]} or {rivals[1]}, not both."
    if options.init_from and (sizes := given("preset", "vocab_size", *SHAPE)):
        yield f"--init-from sets the model's size: leave out {' and '.join(sizes)}."
    for_text = given("text_field", "val_tokens", "batch_tokens", "vocab_size")
    for_text += ["--shift-windows"] if options.shift_windows else []
    for_text += ["--recipe modern"] if options.recipe == "modern" else []
    if options.instructions and for_text:
        yield f"--instructions cannot go with {' or '.join(for_text)}, which is for plain text."
    if options.pace and list(options.pace) != sorted(set(options.pace)):
        yield "--pace must list its steps in rising order."
    for name, needed in () if options.resume else NEEDS.items():  # a resumed run may have it
        if given(name) and not getattr(options, needed):
            yield f"{flag(name)} needs {flag(needed)}."
    if options.lora and options.precision == "fp8":
        yield "--lora has no fp8 form: use --precision bf16."
    if options.cuda_graphs and options.loop.distributed:
        yield "--cuda-graphs works only in 01, on one GPU: leave it out."
    if options.cuda_graphs and options.instructions and not (options.lora or options.resume):
        yield "--cuda-graphs keeps gradients for each record length: leave it out, or add --lora."
    if options.resume and not options.out:
        yield "--resume needs --out, the run folder to continue."
    if options.resume and options.dry_run:
        yield "--dry-run starts afresh: leave out --resume."
    if options.no_save and (options.resume or options.save_every or options.keep_every):
        yield "--no-save contradicts --resume, --save-every and --keep-every: leave it out."
