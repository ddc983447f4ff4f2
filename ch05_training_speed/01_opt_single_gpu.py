"""Every optimisation, on one device: a CPU, a Mac or a GPU.

    python 01_opt_single_gpu.py [--data my.txt] [--help]

`diff -w 00_orig.py 01_opt_single_gpu.py` lists what was gained, and README.md explains the ideas.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import faster, session
from common.data import with_divisors
from common.distributed import World, one_process
from common.fp8 import convert_to_fp8
from common.kernels.choose import choose_kernels
from common.kernels.cuda_graphs import CudaGraphs
from common.optim import build_optimizer, clip_gradients, learning_rate
from common.precision import choose_precision, detect_hardware
from common.short_text import ShortTextTricks


def train(options: session.Options, world: World) -> Path:
    device = world.device
    hardware = detect_hardware(device)
    options = session.with_recorded_flags(options, hardware)  # a resumed run keeps its precision
    precision = choose_precision(hardware, options.precision)
    precision.apply()  # TF32, where the card has it
    session.tune_allocator(options, precision)  # a CPU keeps what one step frees for the next

    plan = session.plan_run(options, precision, world)  # settings, tokens, folder, checkpoint
    cfg, data = plan.cfg, plan.data

    model = session.initial_model(cfg, plan.weights, plan.edit)  # plain, but for --edit or --lora
    on = cfg.speedups  # those that act on this device, unless a flag says otherwise
    kernels = choose_kernels(model, on, precision)  # faster.py's own forms, or tuned ones
    if on.mask_on_the_fly:
        faster.make_masks_on_the_fly(model)
    if on.native_layers:
        faster.use_native_layers(model, kernels.rms_norm)
    if on.fused_attention:
        faster.fuse_attention(model, kernels.attend)
    if on.pad_vocab:
        faster.pad_vocabulary(model)
    if on.chunked_loss:
        faster.chunk_loss(model, kernels.loss, answers_only=bool(cfg.instructions))
    if on.recompute_gelu:
        faster.recompute_gelu(model, kernels.feed_forward)
    if on.activation_checkpointing:
        faster.checkpoint_blocks(model)
    if on.cast_frozen:
        faster.cast_frozen_matrices(model, precision.dtype)
    if precision.name == "fp8":
        convert_to_fp8(model.trf_blocks, precision.hardware)
    faster.use_kernels(model, kernels.others)
    if on.compile:
        faster.compile_blocks(model)
    model.to(device)

    optimizer = build_optimizer(model, cfg, precision)  # fused AdamW, or Muon
    tricks = ShortTextTricks(model, optimizer, plan.tokenizer)  # only the modern recipe uses them
    autocast = precision.autocast()  # lowers the inputs of the matmuls. Weights stay fp32.
    # Unless the precision is fp16 the scaler is disabled, and its calls pass straight through.
    scaler = torch.amp.GradScaler(device.type, enabled=precision.loss_scaling)
    # Training goes through `forward`. The plain `model` is what is evaluated and saved.
    forward = CudaGraphs(model, precision) if on.cuda_graphs else model

    with session.Run(plan, model, optimizer, scaler) as run:
        cfg = session.warm_up(run, forward)  # a trial pass finds the settings that work here
        data.micro_batch_size = cfg.micro_batch_size  # smaller than planned, if memory ran out
        for step in run.steps():
            cfg = session.keep_to_minutes(run)  # under --minutes, cfg.steps follows the clock
            torch.manual_seed(cfg.dropout_seed(step, world.rank))
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step, cfg)

            # One pass if the batch fits in memory. If not, its parts' gradients add up.
            micro_batches = with_divisors(data.micro_batches(step), world)
            step_loss = torch.zeros((), device=device)
            for inputs, targets, divisor in micro_batches:  # (micro_batch_size, context_length)
                with autocast:
                    loss = forward(inputs, targets) / divisor
                scaler.scale(loss).backward()
                step_loss += loss.detach()  # no .item(): that would wait for the GPU

            scaler.unscale_(optimizer)  # the limit is for the true gradients
            grad_norm = clip_gradients(model, cfg.clip)
            scaler.step(optimizer)  # skips the update if an fp16 gradient overflowed
            scaler.update()
            tricks.after_step(step, cfg)
            optimizer.zero_grad()

            run.end_step(step_loss, grad_norm)  # logs; evaluates and saves when due
    return plan.folder.path


def main() -> None:
    with session.clear_errors():
        options = session.parse_options("train")
        with one_process(options.device) as world:
            train(options, world)


if __name__ == "__main__":
    main()
