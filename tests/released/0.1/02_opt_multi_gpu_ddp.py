"""01 plus DistributedDataParallel: each rank holds the whole model and takes part of the batch.

    torchrun --nproc-per-node 2 02_opt_multi_gpu_ddp.py [--data my.txt] [--help]

`diff -w 01_opt_single_gpu.py 02_opt_multi_gpu_ddp.py` shows all that DDP takes.
"""

import sys
from argparse import Namespace
from contextlib import nullcontext  # DDP
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel  # DDP

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.distributed import World, process_group  # DDP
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
    # DDP: averages each bucket of gradients over the ranks while backward computes the next.
    # Gradients that are views of the buckets need no second copy. DDP cannot run on MPS.
    can_wrap = device.type != "mps"
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if can_wrap else None
    forward = torch.compile(ddp or model, dynamic=False) if cfg.speedups.compile else ddp or model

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
                # DDP: communicate on the last pass only. no_sync must cover forward too.
                is_last = inputs is micro_batches[-1][0]
                with ddp.no_sync() if ddp and not is_last else nullcontext():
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
        args = parse_options("ddp")  # DDP: join the ranks that torchrun started
        with process_group(args.device, args.rank_timeout) as world:
            train(args, world)


if __name__ == "__main__":
    main()
