"""The most that the tensors of a training step take at once. A test holds it to the real sum."""

from dataclasses import dataclass

from ..config import ModelConfig, Speedups
from ..kernels.attention import BLOCK
from ..kernels.loss_fp32 import chunk_tokens
from ..kernels.loss_tiles import BF16_CHUNK_TOKENS
from ..loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from ..muon import STACK_ELEMENTS
from ..qwen3 import feed_forward_width
from .flops import adapter_weights, block_matrix_weights, count_parameters


@dataclass(frozen=True)
class Step:
    model: ModelConfig
    on: Speedups  # fused_attention must say whether it really acts
    context_length: int
    sequences: int  # in a forward pass
    size: int  # of a number in the compute dtype, in bytes
    device_type: str
    muon: int = False
    accumulating: int = True
    ddp: int = False
    shards: int = 0  # the ranks of 03
    fp16: int = False

    @property
    def tokens(self) -> int:
        return self.sequences * self.context_length

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"

    @property
    def has_cpu_kernels(self) -> bool:
        return self.on_cpu and not self.fp16 and self.on.tuned_kernels and not self.on.compile

    @property
    def mask_bytes(self) -> int:
        """Of dropout's mask, which torch keeps in fp32 on a CPU."""
        return 4 if self.on_cpu and not self.on.fast_dropout else 1


def peak_tensor_bytes(step: Step) -> float:
    """The largest of three moments: the loss, the end of backward, and the optimizer's step."""
    model, share = step.model, 1 / max(step.shards, 1)
    weights, in_blocks = 4 * count_parameters(model), 4 * block_matrix_weights(model)
    table = 4 * model.vocab_size * model.emb_dim
    # AdamW keeps two averages of each weight, and Muon one.
    learning = 4 * adapter_weights(model) or weights
    state = share * (weights + 2 * learning - (min(in_blocks, learning) if step.muon else 0))
    state -= in_blocks / 2 * step.on.cast_frozen
    gradients = share * learning
    held = bool(step.accumulating or step.ddp)  # DDP's gradients are views of its buckets
    # 03 gathers the output layer for the whole pass, and two blocks at a time.
    gathered = table + 2 * in_blocks / model.n_layers if step.shards else 0

    at_loss = held * gradients + gathered + _activations(step) + _loss(step, table)
    # A table's new gradient stands beside the old one. 03 also copies it, to send it.
    new_tables = 0 if model.lora_rank else 3 if step.shards else held + model.tie_head
    at_end = gradients + new_tables * table
    at_update = gradients + share * _optimizer(step, learning, min(table, learning))
    # 03 evaluates a whole copy of the weights.
    logits = 10 * model.vocab_size * min(step.tokens, 128 if step.on_cpu else GPU_CHUNK_TOKENS // 2)
    return state + max(at_loss, at_end, at_update, weights + logits if step.shards else 0)


def _activations(step: Step) -> float:
    """What forward keeps for backward."""
    model = step.model
    width = step.tokens * model.emb_dim
    scores = step.tokens * model.n_heads * step.context_length
    kept_per_score, passing_per_score = _bytes_per_score(step)
    block = width * _bytes_per_width(step) + scores * kept_per_score
    has_16_bit_copies = step.size == 2 and not step.on.cast_frozen
    others = 2 * block_matrix_weights(model) * has_16_bit_copies + scores * passing_per_score
    if step.on.activation_checkpointing:
        return model.n_layers * 4 * width + block + others
    return model.n_layers * block + others + 8 * width


def _bytes_per_width(step: Step) -> float:
    """Of one block, for each token: tensors in the compute dtype, and the norms' in fp32."""
    on, size = step.on, step.size
    masks = 2 * step.mask_bytes * bool(step.model.drop_rate)
    if step.model.arch == "gpt2":
        layers = 14 * size + 8 if on.native_layers else 22 * size + 24
        return layers - 4 * size * on.recompute_gelu + masks
    model, has_qk_norm = step.model, step.model.arch == "qwen3"
    attention, feed_forward = model.n_heads * model.head_size, feed_forward_width(model)
    tensors = 4 + ((4 + 2 * has_qk_norm) * attention + 4 * feed_forward) / model.emb_dim
    if on.native_layers and step.on_cpu and not on.compile:
        return tensors * size + (4 - size) * (2 + 2 * has_qk_norm) + masks
    fused_norm = on.native_layers and step.device_type == "cuda"
    return tensors * size + (8 if fused_norm else 16) * (1 + has_qk_norm) + masks


def _bytes_per_score(step: Step) -> tuple[float, float]:
    """Of attention: kept by each block, and needed once more in passing."""
    dropout = bool(step.model.drop_rate) and step.model.arch == "gpt2"
    if step.on.fused_attention:
        return 0, 0
    if dropout and step.on.fast_dropout and step.has_cpu_kernels:  # only half of the mask is kept
        share = min(BLOCK / step.context_length, 1)
        return (1 + share) / 2, max(16 * share, 3)
    if step.on_cpu or step.size == 4:
        return step.size + dropout * (step.mask_bytes + step.size), 0
    return 4 + step.size + dropout * step.mask_bytes, 0  # autocast runs softmax in fp32


def _loss(step: Step, table: int) -> float:
    vocab, head_copy = step.model.vocab_size, table / 2 * (step.size == 2)
    if not step.tokens:
        return 0
    if step.on.chunked_loss:
        rows = min(step.tokens, CPU_CHUNK_TOKENS if step.on_cpu else GPU_CHUNK_TOKENS)
        if step.on_cpu and step.size == 4 and step.on.tuned_kernels and not step.on.onednn:
            rows = chunk_tokens(step.tokens, vocab, step.model.emb_dim)
        elif step.on_cpu and step.size == 2 and step.on.tuned_kernels and not step.fp16:
            rows = min(step.tokens, BF16_CHUNK_TOKENS)
        # The head's gradient is made in 16 bits before it is added up. fp16 also rescales the head.
        copies = head_copy * (1 + (not step.on_cpu) * ((not step.model.lora_rank) + step.fp16))
        return table * (not step.model.lora_rank) + copies + rows * vocab * _bytes_per_logit(step)
    return head_copy + step.tokens * vocab * 12  # log_softmax's output, and two gradients


def _bytes_per_logit(step: Step) -> int:
    """loss.py holds a chunk's logits and their softmax, which for fp16 is in fp32."""
    if step.fp16:
        return 6
    in_place = step.on.tuned_kernels and (step.on_cpu or (step.on.compile and step.size == 2))
    return step.size * (1 if in_place else 2)


def _optimizer(step: Step, weights: int, table: int) -> float:
    largest = 4 * 4 * step.model.emb_dim**2
    stack = min(max(4 * STACK_ELEMENTS, largest), largest * step.model.n_layers)
    unfused = 2 * table if step.on_cpu else weights
    return max(5 * stack * step.muon, 0 if step.on.fused_optimizer else unfused)
