"""The baseline: the book's recipe, on the same data and the same clock as the other scripts.

True fp32, the hand-written layers of common/model.py, PyTorch's default initialisation, dropout
0.1, and plain AdamW at a constant 5e-4.

    python 00_orig.py [--data my.txt] [--help]
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import session
from common.data import with_divisors
from common.distributed import World, one_process
from common.optim import clip_gradients
from common.precision import choose_precision, detect_hardware


def train(options: session.Options, world: World) -> Path:
    device = world.device
    precision = choose_precision(detect_hardware(device), "fp32")
    precision.apply()  # TF32 off

    plan = session.plan_run(options, precision, world)  # settings, tokens, folder, checkpoint
    cfg, data = plan.cfg, plan.data

    model = session.initial_model(cfg, plan.weights, plan.edit)  # plain, but for --edit
    model.to(device)

    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, weight_decay=cfg.weight_decay)

    with session.Run(plan, model, optimizer) as run:
        cfg = session.warm_up(run, model)  # a trial pass finds the settings that work here
        data.micro_batch_size = cfg.micro_batch_size  # smaller than planned, if memory ran out
        for step in run.steps():
            cfg = session.keep_to_minutes(run)  # under --minutes, cfg.steps follows the clock
            torch.manual_seed(cfg.dropout_seed(step, world.rank))

            # One pass if the batch fits in memory. If not, its parts' gradients add up.
            micro_batches = with_divisors(data.micro_batches(step), world)
            step_loss = torch.zeros((), device=device)
            for inputs, targets, divisor in micro_batches:  # (micro_batch_size, context_length)
                loss = model(inputs, targets) / divisor
                loss.backward()
                step_loss += loss.detach()

            grad_norm = clip_gradients(model, limit=0)  # no limit: it is only measured
            optimizer.step()
            optimizer.zero_grad()

            run.end_step(step_loss, grad_norm)  # logs; evaluates and saves when due
    return plan.folder.path


def main() -> None:
    with session.clear_errors():
        options = session.parse_options("orig")
        with one_process(options.device) as world:
            train(options, world)


if __name__ == "__main__":
    main()
