"""Copy the log to TensorBoard and to Weights & Biases. If one of them fails, training goes on."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from secrets import token_hex

from ..planning.values import Plan
from ..support.errors import first_line
from ..support.storage import write_text

NOT_CHARTED = ("step", "format_version")


class TensorBoard:
    def __init__(self, plan: Plan, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        purge_from = first_step + 1 if first_step else 0
        self.writer = SummaryWriter(plan.folder.path / "tensorboard", purge_step=purge_from)

    def log(self, step: int, values: dict) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        self.writer.close()


class WandB:
    def __init__(self, plan: Plan, first_step: int) -> None:
        import wandb

        given = os.environ.get("WANDB_RUN_ID")
        record = plan.folder.path / "wandb.json"  # so that a resumed run continues the same one
        if not record.exists():
            write_text(record, json.dumps({"format_version": 1, "id": given or token_hex(6)}))
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "gptspeed"),
            name=os.environ.get("WANDB_NAME") or plan.folder.path.resolve().name,
            id=given or json.loads(record.read_bytes())["id"],
            resume="allow",
            dir=os.environ.get("WANDB_DIR") or plan.folder.path,
            config=asdict(plan.cfg),
            allow_val_change=True,
            settings=wandb.Settings(console="off", init_timeout=30, login_timeout=30),
        )
        # wandb's own counter cannot go back, and a resumed run may repeat some steps.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict) -> None:
        self.run.log(values | {"step": step})

    def close(self) -> None:
        self.run.finish()


class Loggers:
    def __init__(self, plan: Plan, first_step: int, say: Callable[[str], None]) -> None:
        self.say = say
        self.open: list[TensorBoard | WandB] = []
        for kind, wanted in ((TensorBoard, plan.options.tensorboard), (WandB, plan.options.wandb)):
            try:
                self.open += [kind(plan, first_step)] if wanted and plan.world.is_main else []
            except Exception as error:  # their failures share no base class
                self._warn(kind, error)

    def log(self, lines: list[dict]) -> None:
        for line in lines:
            values = {k: v for k, v in line.items() if k not in NOT_CHARTED and v is not None}
            for logger in list(self.open):
                try:
                    logger.log(line["step"], values)
                except Exception as error:
                    self._warn(type(logger), error)
                    self.open.remove(logger)
                    with suppress(Exception):
                        logger.close()

    def close(self) -> None:
        while self.open:
            with suppress(Exception):
                self.open.pop().close()

    def _warn(self, kind: type, error: Exception) -> None:
        self.say(
            f"Warning: {kind.__name__} failed ({first_line(error)}). Training goes on without it, "
            "and metrics.jsonl has every line."
        )
