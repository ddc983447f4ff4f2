"""Every optimisation, on one device: a CPU, a Mac or a GPU.

    python 01_opt_single_gpu.py [--data my.txt] [--help]

The update is written out below. The faster layers are in common/layers.py and the chunked loss
is in common/loss.py. README.md, beside this file, takes the optimisations one at a time.
"""

import sys
from argparse import Namespace
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.distributed import World, one_process
from common.errors import clear_errors
from common.model import build_model
from common.optim import build_optimizer, learning_rate
from common.options import parse_options
from common.plan import plan_run
from common.precision import choose_precision, detect_hardware
from common.runlog import Run


def train(args: Namespace, world: World) -> None:
    device = world.device
    precision = choose_precision(detect_hardware(device), args.precision)
    precision.apply()  # TF32, where the card has it

    plan = plan_run(args, precision, world)  # defaults, tokens, the run folder, any checkpoint
    cfg, data = plan.cfg, plan.data

    # Weights stay fp32. Autocast lowers only the inputs of the matmuls.
    model = build_model(cfg, precision, plan.weights).to(device)
    optimizer = build_optimizer(model, cfg, precision)
    # Unless the precision is fp16 the scaler is disabled, and its calls pass straight through.
    scaler = torch.amp.GradScaler(device.type, enabled=precision.loss_scaling)

    # Training goes through `forward`. The plain `model` is what is evaluated and saved.
    forward = torch.compile(model, dynamic=False) if cfg.speedups.compile else model

    with Run(plan, model, optimizer, scaler) as run:
        run.warm_up(forward)
        for step in run.steps():
            torch.manual_seed(cfg.dropout_seed(step, world.rank))
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step, cfg)

            # Gradients add up over micro-batches, so a large batch needs a small one's memory.
            micro_batches = data.micro_batches(step)
            step_loss = torch.zeros((), device=device)
            for inputs, targets in micro_batches:  # each (micro_batch_size, context_length)
                with precision.autocast():
                    loss = forward(inputs, targets) / len(micro_batches)
                scaler.scale(loss).backward()
                step_loss += loss.detach()  # no .item(): that would wait for the GPU

            if cfg.clip:
                scaler.unscale_(optimizer)  # the limit is for the true gradients
                torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
            scaler.step(optimizer)  # skips the update if an fp16 gradient overflowed
            scaler.update()
            optimizer.zero_grad()

            run.end_step(step_loss)  # logs; evaluates and saves when due


def main() -> None:
    with clear_errors():
        args = parse_options("train")
        with one_process(args.device) as world:
            train(args, world)


if __name__ == "__main__":
    main()
