"""The baseline: the book's recipe, on the same data and the same clock as the other scripts.

True fp32, the hand-written layers of common/model.py, PyTorch's default initialisation, dropout
0.1, and plain AdamW at a constant 5e-4.

    python 00_orig.py [--data my.txt] [--help]
"""

import sys
from argparse import Namespace
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.distributed import World, one_process
from common.formats.architectures import initial_model
from common.optim import clip_gradients
from common.precision import choose_precision, detect_hardware
from common.run.options import parse_options
from common.run.plan import plan_run
from common.run.runlog import Run
from common.support.errors import clear_errors


def train(args: Namespace, world: World) -> Path:
    device = world.device
    precision = choose_precision(detect_hardware(device), "fp32")
    precision.apply()  # TF32 off

    plan = plan_run(args, precision, world)  # defaults, tokens, the run folder, any checkpoint
    cfg, data = plan.cfg, plan.data

    model = initial_model(cfg, plan.weights)  # the plain GPTModel
    model.to(device)

    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, weight_decay=cfg.weight_decay)

    with Run(plan, model, optimizer) as run:
        run.warm_up(model)
        for step in run.steps():
            torch.manual_seed(cfg.dropout_seed(step, world.rank))

            # One pass if the batch fits in memory. If not, its parts' gradients add up.
            micro_batches = data.micro_batches(step)
            step_loss = torch.zeros((), device=device)
            for inputs, targets in micro_batches:  # each (micro_batch_size, context_length)
                loss = model(inputs, targets) / len(micro_batches)
                loss.backward()
                step_loss += loss.detach()

            grad_norm = clip_gradients(model, limit=0)  # no limit: it is only measured
            optimizer.step()
            optimizer.zero_grad()

            run.end_step(step_loss, grad_norm)  # logs; evaluates and saves when due
    return plan.folder.path


def main() -> None:
    with clear_errors():
        args = parse_options("orig")
        with one_process(args.device) as world:
            train(args, world)


if __name__ == "__main__":
    main()
