"""Show a run as it goes: a bar in a terminal, plain lines in a pipe, and TensorBoard on request."""

import sys
import time

from tqdm import tqdm

from ..support.errors import silence_stdout
from .plan import Plan

PLAIN_LINE_SECONDS = 10


class Progress:
    """Silent on every rank but 0."""

    def __init__(self, plan: Plan, first_step: int) -> None:
        self.steps, self.visible = plan.cfg.steps, plan.world.is_main
        self._tokens_per_step = plan.cfg.tokens_per_step
        self._bar: tqdm | None = None
        self._last_line = -float("inf")
        self._board = None
        if self.visible and plan.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            purge_from = first_step + 1 if first_step else 0
            self._board = SummaryWriter(plan.folder.path / "tensorboard", purge_step=purge_from)

    def say(self, text: str) -> None:
        if not self.visible:
            return
        try:
            tqdm.write(text)
            sys.stdout.flush()
        except BrokenPipeError:  # Ctrl-C also ends a `| tee`, and that must not cost the save
            silence_stdout()

    def trained(self, lines: list[dict], tokens_per_second: float) -> None:
        if not self.visible:
            return
        for line in lines if self._board else ():
            self.chart("train_loss", line["train_loss"], line["step"])
        step, loss = lines[-1]["step"], lines[-1]["train_loss"]
        left = tqdm.format_interval((self.steps - step) * self._tokens_per_step / tokens_per_second)
        status = f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s, {left} left"
        if sys.stdout.isatty() and sys.stderr.isatty():
            if self._bar is None:
                layout = "step {n_fmt}/{total_fmt} |{bar}| {desc}"
                self._bar = tqdm(total=self.steps, bar_format=layout, dynamic_ncols=True)
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif step == self.steps or time.monotonic() - self._last_line > PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            self.say(f"step {step}/{self.steps}: {status}")

    def chart(self, name: str, value: float, step: int) -> None:
        if self._board:
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._board:
            self._board.close()
