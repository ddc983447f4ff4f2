"""The baseline: the book's recipe, on the same data and the same clock as 01 and 02.

True fp32, hand-written attention, LayerNorm and GELU (the first halves of common/layers.py),
PyTorch's default initialisation, 50,257 output rows, dropout 0.1, and plain AdamW at 5e-4.

    python 00_orig.py [--data my.txt] [--help]
"""

import sys
from argparse import Namespace
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.distributed import World, one_process
from common.errors import clear_errors
from common.model import build_model
from common.options import parse_options
from common.plan import plan_run
from common.precision import choose_precision, detect_hardware
from common.runlog import Run


def train(args: Namespace, world: World) -> None:
    precision = choose_precision(detect_hardware(world.device), "fp32")
    precision.apply()  # TF32 off

    plan = plan_run(args, precision, world)  # defaults, tokens, the run folder, any checkpoint
    cfg, data = plan.cfg, plan.data
    model = build_model(cfg, precision, plan.weights).to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, weight_decay=cfg.weight_decay)

    with Run(plan, model, optimizer) as run:
        run.warm_up(model)
        for step in run.steps():
            torch.manual_seed(cfg.dropout_seed(step, world.rank))
            [(inputs, targets)] = data.micro_batches(step)  # each (batch_size, context_length)

            logits = model(inputs)  # (batch_size, context_length, vocab_size)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
            del logits  # backward has no use for them
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            run.end_step(loss)  # logs; evaluates and saves when due


def main() -> None:
    with clear_errors():
        args = parse_options("orig")
        with one_process(args.device) as world:
            train(args, world)


if __name__ == "__main__":
    main()
