"""How much memory a run needs, how much there is, and how much it took."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..config import ModelConfig, Speedups
from ..kernels.attention import BLOCK
from ..kernels.loss_fp32 import chunk_tokens
from ..kernels.loss_tiles import BF16_CHUNK_TOKENS
from ..loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from ..muon import STACK_ELEMENTS
from ..qwen3 import feed_forward_width
from .flops import adapter_weights, block_matrix_weights, count_parameters

RUNTIME_BYTES = 450e6  # torch itself, or a GPU's context and workspaces


def estimate_bytes(
    model: ModelConfig,
    speedups: Speedups,
    context_length: int,
    sequences: int,
    dtype: torch.dtype = torch.float32,
    device_type: str = "cuda",
    muon: bool = False,
    accumulating: bool = True,
    ddp: bool = False,
    shards: int = 0,
) -> int:
    """The peak of one training process, which a test holds to the real sum of its tensors.

    `sequences` are those of a forward pass, and `shards` the ranks of 03. In `speedups`,
    fused_attention must say whether it really acts.
    """
    on, on_cpu, fp16 = speedups, device_type == "cpu", dtype == torch.float16
    tokens, vocab, size = sequences * context_length, model.vocab_size, dtype.itemsize
    weights, in_blocks = 4 * count_parameters(model), 4 * block_matrix_weights(model)
    table, learning = 4 * vocab * model.emb_dim, 4 * adapter_weights(model) or weights
    has_cpu_kernels = on_cpu and on.tuned_kernels and not fp16
    mask_bytes = 4 if on_cpu and not on.fast_dropout else 1  # of dropout: torch's is fp32 on a CPU

    def bytes_per_width() -> float:
        """Of one block, for each token: tensors in the compute dtype, and the norms' in fp32."""
        if model.arch == "gpt2":
            layers = 14 * size + 8 if on.native_layers else 22 * size + 24
            return layers - 4 * size * on.recompute_gelu
        attention, has_qk_norm = model.n_heads * model.head_size, model.arch == "qwen3"
        inner = (4 + 2 * has_qk_norm) * attention + 4 * feed_forward_width(model)
        norm = 8 if on.native_layers and device_type == "cuda" else 16
        if on.native_layers and on_cpu and not on.compile:
            norm = 2 * (4 - size)
        return (4 + inner / model.emb_dim) * size + norm * (1 + has_qk_norm)

    def bytes_per_score() -> tuple[float, float]:
        """Of attention: kept by each block, and needed once more in passing."""
        dropout = bool(model.drop_rate) and model.arch == "gpt2"
        if on.fused_attention:
            return 0, 0
        if dropout and on.fast_dropout and has_cpu_kernels and not on.compile:
            share = min(BLOCK / context_length, 1)
            return (1 + share) / 2, max(16 * share, 3)  # only half of the mask is kept
        if on_cpu or size == 4:
            return size + dropout * (mask_bytes + size), 0
        return 4 + size + dropout * mask_bytes, 0  # autocast runs softmax in fp32

    def activations() -> float:
        """What forward keeps for backward."""
        width, scores = tokens * model.emb_dim, tokens * model.n_heads * context_length
        kept_per_score, passing_per_score = bytes_per_score()
        masks = 2 * mask_bytes * bool(model.drop_rate)
        block = width * (bytes_per_width() + masks) + scores * kept_per_score
        copies_in_16_bits = in_blocks / 2 * (size == 2 and not on.cast_frozen)
        others = copies_in_16_bits + scores * passing_per_score
        if on.activation_checkpointing:
            return model.n_layers * 4 * width + block + others
        return model.n_layers * block + others + 8 * width

    def loss() -> float:
        head_copy, head_learns = table / 2 * (size == 2), not model.lora_rank
        if not on.chunked_loss:
            return head_copy + tokens * vocab * 12  # log_softmax's output, and two gradients
        rows = min(tokens, CPU_CHUNK_TOKENS if on_cpu else GPU_CHUNK_TOKENS)
        if has_cpu_kernels and size == 2:
            rows = min(tokens, BF16_CHUNK_TOKENS)
        elif has_cpu_kernels and not on.onednn:
            rows = chunk_tokens(tokens, vocab, model.emb_dim)
        # loss.py holds a chunk's logits and their softmax, which for fp16 is in fp32.
        in_place = on.tuned_kernels and (on_cpu or (on.compile and size == 2))
        per_logit = 6 if fp16 else size if in_place else 2 * size
        # The head's gradient is made in 16 bits before it is added up. fp16 also rescales the head.
        copies = 1 if on_cpu else 1 + head_learns + fp16
        return table * head_learns + head_copy * copies + rows * vocab * per_logit

    def update() -> float:
        largest = 4 * 4 * model.emb_dim**2
        stack = min(max(4 * STACK_ELEMENTS, largest), largest * model.n_layers)
        unfused = 2 * min(table, learning) if on_cpu else learning
        return max(5 * stack * muon, 0 if on.fused_optimizer else unfused)

    # AdamW keeps two averages of each weight, and Muon one.
    share = 1 / max(shards, 1)
    state = share * (weights + 2 * learning - (min(in_blocks, learning) if muon else 0))
    state -= in_blocks / 2 * on.cast_frozen
    gradients, held = share * learning, accumulating or ddp  # DDP's are views of its buckets
    # 03 gathers the output layer for the whole pass, and two blocks at a time.
    gathered = table + 2 * in_blocks / model.n_layers if shards else 0
    at_loss = held * gradients + gathered + activations() + (loss() if tokens else 0)
    # A table's new gradient stands beside the old one. 03 also copies it, to send it.
    new_tables = 0 if model.lora_rank else 3 if shards else held + model.tie_head
    at_end, at_update = gradients + new_tables * table, gradients + share * update()
    # 03 evaluates a whole copy of the weights.
    logits = 10 * vocab * min(tokens, 128 if on_cpu else GPU_CHUNK_TOKENS // 2)
    at_evaluation = weights + logits if shards else 0
    return int(RUNTIME_BYTES + state + max(at_loss, at_end, at_update, at_evaluation))


def total_bytes(device: torch.device, ranks_on_machine: int = 1) -> int:
    """Installed memory, not free memory: the same command must always make the same choices."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's share
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_bytes()))
    return total // ranks_on_machine


def peak_bytes(device: torch.device) -> tuple[int, str]:
    """The figure, and what it is a figure of."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory(), "held by Metal at the end; it reports no peak"
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device), "tensors on the GPU"
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":  # getrusage would include the peak of the parent process
        peak = 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, "resident memory of the process"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"
