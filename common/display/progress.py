"""Show a run as it goes: a bar in a terminal, plain lines in a pipe, and any loggers' charts."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tqdm import tqdm

from ..planning.values import Plan
from ..support.errors import first_line, printable, silence_stdout
from .loggers import start_tensorboard, start_wandb

PLAIN_LINE_SECONDS = 10
NOT_CHARTED = ("step", "format_version")


class Progress:
    """Silent on every rank but 0."""

    def __init__(self, plan: Plan, first_step: int) -> None:
        self.steps, self.visible = plan.cfg.steps, plan.world.is_main
        self._tokens_per_step = plan.data.tokens_up_to(self.steps) / self.steps
        self._bar: tqdm | None = None
        self._last_line = -float("inf")
        self._closing = ExitStack()
        self._loggers: dict[str, Callable] = {}
        for name, start in {"TensorBoard": start_tensorboard, "WandB": start_wandb}.items():
            if self.visible and getattr(plan.options, name.lower()):
                with self._dropping_on_failure(name):
                    self._loggers[name] = start(plan, first_step, self._closing)

    def say(self, text: str) -> None:
        if not self.visible:
            return
        try:
            tqdm.write(printable(text))
            sys.stdout.flush()
        except OSError:  # the terminal has closed, or Ctrl-C has ended a `| tee`. Still save.
            silence_stdout()

    def trained(self, lines: list[dict], tokens_per_second: float) -> None:
        if not self.visible:
            return
        self.log(lines)
        step, loss = lines[-1]["step"], lines[-1]["train_loss"]
        left = tqdm.format_interval((self.steps - step) * self._tokens_per_step / tokens_per_second)
        status = f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s, {left} left"
        if sys.stdout.isatty() and sys.stderr.isatty():
            with suppress(OSError):
                self._draw_bar(step, status)
        elif step == self.steps or time.monotonic() - self._last_line > PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            self.say(f"step {step}/{self.steps}: {status}")

    def _draw_bar(self, step: int, status: str) -> None:
        if self._bar is None:
            layout = "step {n_fmt}/{total_fmt} |{bar}| {desc}"
            self._bar = tqdm(total=self.steps, bar_format=layout, dynamic_ncols=True)
            self._closing.callback(self._bar.close)
        self._bar.total = self.steps  # --minutes may have changed it
        self._bar.set_description_str(status, refresh=False)
        self._bar.update(step - self._bar.n)

    def chart(self, name: str, value: float, step: int) -> None:
        self.log([{"step": step, name: value}])

    def log(self, lines: list[dict]) -> None:
        for name, log in list(self._loggers.items()):
            with self._dropping_on_failure(name):
                for line in lines:
                    values = {k: v for k, v in line.items() if k not in NOT_CHARTED}
                    log(line["step"], {k: v for k, v in values.items() if v is not None})

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the loggers' failures share no base class
            self._loggers.pop(name, None)
            remedy = "Training goes on without it, and metrics.jsonl has every line."
            self.say(f"Warning: {name} failed ({first_line(error)}). {remedy}")

    def close(self) -> None:
        self._loggers.clear()
        with suppress(Exception):
            self._closing.close()
