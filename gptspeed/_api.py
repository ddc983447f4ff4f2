"""What `import gptspeed` offers."""

import gc
import os
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .common.distributed import World, one_process
from .common.formats.metrics import read_metrics, read_summary
from .common.generate import Sampling, generate_text
from .common.measure.evaluate import Score
from .common.model import GPTModel
from .common.precision import Precision, select_device
from .common.run.config_file import as_words
from .common.run.inference import inference_precision, open_model, score_text
from .common.run.options import build_parser, parse_options
from .common.run.runfolder import RunFolder
from .common.support.errors import UserError, explain
from .common.text.request import DataRequest
from .common.text.tokenizer import Tokenizer

__all__ = ["Model", "Result", "UserError", "load", "train"]

Location = str | os.PathLike
_ONE_AT_A_TIME = threading.RLock()  # the random generator and TF32 belong to the whole process


@dataclass(frozen=True)
class Result:
    folder: Path
    val_loss: float  # the last
    losses: list[float] = field(repr=False)  # of training, a step each
    val_losses: dict[int, float] = field(repr=False)  # by step
    summary: dict = field(repr=False)  # summary.json


def train(**flags: Any) -> Result:
    """Run 01's loop in this process. `train(data="my.txt", n_layers=2, compile=False)` is
    `01_opt_single_gpu.py --data my.txt --n-layers 2 --no-compile`."""
    script = import_module("gptspeed.ch05_training_speed.01_opt_single_gpu")
    with _as_a_guest(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        args = parse_options("train", as_words(flags, build_parser("train")))
        try:
            with one_process(args.device) as world:
                folder = script.train(Namespace(**vars(args) | {"keywords": True}), world)
        except SystemExit as stop:  # it has saved
            raise KeyboardInterrupt if stop.code == 130 else stop from None
        finally:  # a notebook keeps the traceback, and with it the lock of a run that failed early
            for claimed in list(RunFolder.claimed):
                claimed.release()
    gc.collect()  # the next call may need this model's memory
    lines, summary = read_metrics(folder), read_summary(folder)
    losses = [line["train_loss"] for line in lines if "train_loss" in line]
    val_losses = {line["step"]: line["val_loss"] for line in lines if "val_loss" in line}
    return Result(folder, summary["val_loss"], losses, val_losses, summary)


@dataclass(frozen=True)
class Model:
    module: GPTModel = field(repr=False)  # in evaluation mode
    tokenizer: Tokenizer = field(repr=False)
    precision: Precision = field(repr=False)
    device: torch.device

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 50,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 123,
        stop_at_end: bool = False,
    ) -> str:
        """The prompt and its continuation, as sample.py prints them."""
        if min(max_new_tokens, temperature, top_k or 0) < 0 or not 0 < top_p <= 1:
            raise UserError(
                "max_new_tokens, temperature and top_k must be 0 or more, and top_p above 0 "
                "and at most 1."
            )
        sampling = Sampling(temperature, top_k, top_p, seed, stop_at_end)
        with _as_a_guest():
            self.precision.apply()
            start = self.module, self.tokenizer, prompt
            return prompt + "".join(generate_text(*start, max_new_tokens, sampling, self.precision))

    def evaluate(
        self, data: Location | Sequence[Location], context_length: int | None = None, **flags: Any
    ) -> Score:
        """Score the whole of some files. `flags` are encoding, text_field and max_tokens."""
        with _as_a_guest():
            self.precision.apply()
            parser = build_parser("train")
            request = DataRequest.from_flags(
                parser.parse_args(as_words(flags | {"data": data}, parser))
            )
            where = self.precision, World(self.device)
            return score_text(self.module, self.tokenizer, request, context_length, *where)[0]


def load(
    model: Location,
    *,
    device: str = "auto",
    precision: str = "auto",
    n_heads: int | None = None,
    tokenizer: str | None = None,
) -> Model:
    """A run folder, best.pt, gpt2, a Hugging Face folder or a .pth file."""
    with _as_a_guest(), torch.random.fork_rng(devices=[]):
        where, _ = select_device(device)
        chosen = inference_precision(where, precision)
        module, its_tokenizer = open_model(os.fspath(model), chosen, where, n_heads, tokenizer)
        return Model(module, its_tokenizer, chosen, where)


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Leave TF32 as it was, and raise whatever the caller can mend as a UserError."""
    with _ONE_AT_A_TIME:
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:  # it was set by the newer switch, which this one cannot read
            before = "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            if message := explain(error):
                raise UserError(message) from error
            raise
        finally:
            torch.set_float32_matmul_precision(before)
