"""The installed `gptspeed` command. It starts the same scripts that a clone has."""

import sys
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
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
RANK_FLAGS = ("-n", "--nproc-per-node", "--nproc")


def main() -> None:
    name, *words = sys.argv[1:] or ["--help"]
    if name == "run-file":  # how a rank or a benchmark starts one of our files in a new process
        run_file(Path(words[0]), words[1:])
        return
    from gptspeed.common import __version__
    from gptspeed.common.support.errors import UserError, clear_errors

    with clear_errors():
        if name in ("-h", "--help"):
            lines = [f"  {command:<16} {text}" for command, (_, text) in COMMANDS.items()]
            print("usage: gptspeed COMMAND [options]\n\ncommands:", *lines, sep="\n")
            print("\ngptspeed COMMAND --help lists its options. --version shows the version.")
        elif name == "--version":
            print(f"gptspeed {__version__}")
        elif name not in COMMANDS:
            raise UserError(f"Unknown command {name!r}. Choose from: {', '.join(COMMANDS)}.")
        else:
            start(name, words)


def start(name: str, words: list[str]) -> None:
    from gptspeed.common.flags.arguments import whole
    from gptspeed.common.flags.parser import DESCRIPTIONS, build_parser

    script = ROOT / COMMANDS[name][0]
    if name in DESCRIPTIONS:  # parse here too, so that --help need not wait for torch
        parser = build_parser(name, f"gptspeed {name}")
        if name in ("ddp", "fsdp"):
            text = "processes (default: one for each GPU, or 2 on a CPU)"
            parser.add_argument(*RANK_FLAGS, type=whole(1), help=text)
        args = parser.parse_args(words)
        if name in ("ddp", "fsdp"):
            launch_ranks(script, args.nproc_per_node, args.device, words)
            return
    run_file(script, words)


def run_file(script: Path, words: list[str]) -> None:
    from gptspeed.common.support.errors import clear_errors

    sys.argv = [str(script), *words]
    with clear_errors():
        parts = script.resolve().relative_to(ROOT).with_suffix("").parts
        import_module(".".join(("gptspeed", *parts))).main()


def launch_ranks(script: Path, count: int | None, device_request: str, words: list[str]) -> None:
    import torch

    from gptspeed.common.commands.launcher import launch

    stripper = ArgumentParser(add_help=False, allow_abbrev=False)
    stripper.add_argument(*RANK_FLAGS)
    _, words = stripper.parse_known_args(words)
    on_cpu = device_request == "cpu" or not torch.accelerator.is_available()
    count = count or (2 if on_cpu else torch.accelerator.device_count())
    if status := launch(count, [__file__, "run-file", str(script), *words]):
        sys.exit(status)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT if (ROOT / "gptspeed").is_dir() else ROOT.parent))
    main()
