"""The installed `gptspeed` command. It starts the same scripts that a clone has."""

import sys
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":  # A clone has gptspeed/ beside this folder, and an install around it.
    sys.path.insert(0, next(str(p) for p in Path(__file__).parents if (p / "gptspeed").is_dir()))

from gptspeed.common import __version__
from gptspeed.common.commands.launcher import ROOT, launch
from gptspeed.common.flags.arguments import whole
from gptspeed.common.flags.parser import build_parser
from gptspeed.common.support.errors import UserError, clear_errors

COMMANDS = {
    "orig": ("ch05_training_speed/00_orig.py", "train by the book's recipe"),
    "train": ("ch05_training_speed/01_opt_single_gpu.py", "train with every optimisation"),
    "ddp": ("ch05_training_speed/02_opt_multi_gpu_ddp.py", "train in several processes"),
    "fsdp": ("ch05_training_speed/03_opt_multi_gpu_fsdp.py", "the same, with the model sharded"),
    "doctor": ("scripts/doctor.py", "find what is wrong or slow in any training script"),
    "experiment": ("scripts/experiment.py", "test an idea over seeds and rates, for a verdict"),
    "plan": ("scripts/plan.py", "say whether a run would fit, and how long it would take"),
    "prepare": ("scripts/prepare.py", "tokenise ahead of a run"),
    "check-precision": ("scripts/check_precision.py", "show what this machine really computes"),
    "ladder": ("scripts/speed_ladder.py", "measure each optimisation"),
    "benchmark": ("scripts/benchmark.py", "compare with other implementations"),
    "sample": ("scripts/sample.py", "continue a prompt"),
    "chat": ("scripts/chat.py", "talk to a model that was trained on instructions"),
    "evaluate": ("scripts/evaluate.py", "score a model on a text or a task"),
    "convert": ("scripts/convert.py", "export to Hugging Face, GGUF, PEFT or the book's model"),
    "plot": ("scripts/plot_runs.py", "compare the curves and results of runs"),
}


def main() -> None:
    name, *words = sys.argv[1:] or ["--help"]
    with clear_errors():
        if name in ("-h", "--help"):
            lines = [f"  {command:<16} {text}" for command, (_, text) in COMMANDS.items()]
            print("usage: gptspeed COMMAND [options]\n\ncommands:", *lines, sep="\n")
            print("\ngptspeed COMMAND --help lists its options. --version shows the version.")
        elif name == "--version":
            print(f"gptspeed {__version__}")
        elif name == "run-file":  # how a rank or a benchmark starts one of our files
            run_file(Path(words[0]), words[1:])
        elif name in ("ddp", "fsdp"):
            launch_ranks(name, words)
        elif name in COMMANDS:
            if name in ("orig", "train"):  # Parse here too, so that --help need not wait for torch.
                build_parser(name, f"gptspeed {name}").parse_args(words)
            run_file(ROOT / COMMANDS[name][0], words)
        else:
            raise UserError(f"Unknown command {name!r}. Choose from: {', '.join(COMMANDS)}.")


def run_file(script: Path, words: list[str]) -> None:
    sys.argv = [str(script), *words]
    parts = script.resolve().relative_to(ROOT).with_suffix("").parts
    import_module(".".join(("gptspeed", *parts))).main()


def launch_ranks(name: str, words: list[str]) -> None:
    whole_line, own = build_parser(name, f"gptspeed {name}"), ArgumentParser(allow_abbrev=False)
    for parser in (whole_line, own):
        text = "processes (default: one for each GPU, or 2 on a CPU)"
        parser.add_argument("-n", "--nproc-per-node", "--nproc", type=whole(1), help=text)
    args, for_the_script = whole_line.parse_args(words), own.parse_known_args(words)[1]
    import torch

    on_cpu = args.device == "cpu" or not torch.accelerator.is_available()
    count = args.nproc_per_node or (2 if on_cpu else torch.accelerator.device_count())
    sys.exit(launch(count, [__file__, "run-file", str(ROOT / COMMANDS[name][0]), *for_the_script]))


if __name__ == "__main__":
    main()
