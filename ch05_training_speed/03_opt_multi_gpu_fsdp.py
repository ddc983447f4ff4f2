"""01 plus sharding: each rank holds a share of the weights, the gradients and the optimizer.

    torchrun --nproc-per-node 2 03_opt_multi_gpu_fsdp.py [--data my.txt] [--help]

`diff -w 01_opt_single_gpu.py 03_opt_multi_gpu_fsdp.py` shows all that sharding takes.
"""

import sys
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh  # FSDP
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import faster, session
from common.data import with_divisors
from common.distributed import World, process_group  # FSDP
from common.fp8 import convert_to_fp8
from common.kernels.choose import choose_kernels
from common.kernels.sharded_muon import share_out_muon  # FSDP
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
    # FSDP: each rank moves its rows of each weight to its device. A unit's weights are gathered
    # just before they are used, in forward and again in backward, and dropped afterwards.
    mesh = init_device_mesh(device.type, (world.size,))
    # An edit may need fp32 weights, or the embedding at any time.
    stock = not session.why_edited(model)
    # A block's weights travel in the compute dtype, which in 16 bits halves what is sent.
    travel_as = precision.dtype if stock else torch.float32
    policy = MixedPrecisionPolicy(travel_as, torch.float32, cast_forward_inputs=False)
    for block in model.trf_blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    if stock and not cfg.model.tie_head:
        fully_shard(model.tok_emb, mesh=mesh)
    fully_shard(model, mesh=mesh)  # what is left, out_head above all

    optimizer = build_optimizer(model, cfg, precision)  # fused AdamW, or Muon
    share_out_muon(optimizer)  # FSDP: AdamW can update rows, but Muon needs whole matrices
    tricks = ShortTextTricks(model, optimizer, plan.tokenizer)  # only the modern recipe uses them
    autocast = precision.autocast()  # lowers the inputs of the matmuls. Weights stay fp32.
    # Unless the precision is fp16 the scaler is disabled, and its calls pass straight through.
    scaler = torch.amp.GradScaler(device.type, enabled=precision.loss_scaling)
    # Training goes through `forward`. The plain `model` is what is evaluated and saved.
    forward = model  # FSDP: a CUDA graph cannot record weights that come and go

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
        options = session.parse_options("fsdp")  # FSDP: join the ranks that torchrun started
        with process_group(options.device, options.rank_timeout) as world:
            train(options, world)


if __name__ == "__main__":
    main()
