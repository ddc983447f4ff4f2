"""The installed `gptspeed` command. It starts the same scripts that a clone has."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = {
    "orig": ("ch05_training_speed/00_orig.py", "train by the book's recipe"),
    "train": ("ch05_training_speed/01_opt_single_gpu.py", "train with every optimisation"),
    "ddp": ("ch05_training_speed/02_opt_multi_gpu_ddp.py", "train in several processes"),
    "check-precision": ("scripts/check_precision.py", "show what this machine really computes"),
    "ladder": ("scripts/speed_ladder.py", "measure each optimisation"),
    "benchmark": ("scripts/benchmark.py", "compare with other implementations"),
    "sample": ("scripts/sample.py", "continue a prompt"),
    "evaluate": ("scripts/evaluate.py", "score a model on a text"),
    "convert": ("scripts/convert.py", "export to Hugging Face or to the book's model"),
    "plot": ("scripts/plot_runs.py", "overlay the loss curves of runs"),
}


def main() -> None:
    sys.path.insert(0, str(ROOT))  # as each script does
    from common import __version__
    from common.support.errors import UserError, clear_errors

    name, *words = sys.argv[1:] or ["--help"]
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
    from common.run.arguments import whole
    from common.run.options import DESCRIPTIONS, build_parser

    script = ROOT / COMMANDS[name][0]
    if name in DESCRIPTIONS:  # parse here too, so that --help need not wait for torch
        parser = build_parser(name, f"gptspeed {name}")
        if name == "ddp":
            parser.add_argument(
                "-n",
                "--nproc-per-node",
                "--nproc",
                type=whole(1),
                help="processes (default: one for each GPU, or 2 on a CPU)",
            )
        args = parser.parse_args(words)
        if name == "ddp":
            launch_ranks(script, args.nproc_per_node, args.device, words)
            return
    sys.argv = [str(script), *words]
    runpy.run_path(str(script), run_name="__main__")


def launch_ranks(script: Path, count: int | None, device_request: str, words: list[str]) -> None:
    from argparse import ArgumentParser

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from bench.launch import local_launch

    stripper = ArgumentParser(add_help=False, allow_abbrev=False)
    stripper.add_argument("-n", "--nproc-per-node", "--nproc")
    _, words = stripper.parse_known_args(words)
    on_cpu = device_request == "cpu" or not torch.accelerator.is_available()
    count = count or (2 if on_cpu else torch.accelerator.device_count())
    try:
        torchrun.main([*local_launch(count), str(script), *words])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError:  # the ranks have said why
        sys.exit(1)


if __name__ == "__main__":
    main()
