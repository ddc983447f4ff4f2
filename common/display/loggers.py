"""Copy the log to TensorBoard and to Weights & Biases. Each gives a function that logs a step."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from secrets import token_hex

from ..planning.values import Plan
from ..support.storage import write_text


def start_tensorboard(plan: Plan, first_step: int, closing: ExitStack) -> Callable:
    from torch.utils.tensorboard import SummaryWriter

    purge_from = first_step + 1 if first_step else 0
    writer = SummaryWriter(plan.folder.path / "tensorboard", purge_step=purge_from)
    closing.callback(writer.close)

    def log(step: int, values: dict) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return log


def start_wandb(plan: Plan, first_step: int, closing: ExitStack) -> Callable:
    import wandb

    given = os.environ.get("WANDB_RUN_ID")
    record = plan.folder.path / "wandb.json"  # so that a resumed run continues the same one
    if not record.exists():
        write_text(record, json.dumps({"format_version": 1, "id": given or token_hex(6)}))
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "gptspeed"),
        name=os.environ.get("WANDB_NAME") or plan.folder.path.resolve().name,
        id=given or json.loads(record.read_bytes())["id"],
        resume="allow",
        dir=os.environ.get("WANDB_DIR") or plan.folder.path,
        config=asdict(plan.cfg),
        allow_val_change=True,
        settings=wandb.Settings(console="off", init_timeout=30, login_timeout=30),
    )
    closing.callback(run.finish)
    # wandb's own counter cannot go back, and a resumed run may repeat some steps.
    run.define_metric("*", step_metric="step")
    return lambda step, values: run.log(values | {"step": step})
