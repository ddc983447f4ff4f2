"""The most that the tensors of a training step take at once. A test holds it to the real sum."""

from dataclasses import dataclass

from ..config import ModelConfig, Speedups
from ..kernels.attention import BLOCK
from ..kernels.loss_fp32 import chunk_tokens
from ..loss import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from ..muon import STACK_ELEMENTS
from .flops import block_matrix_weights, count_parameters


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

    @property
    def tokens(self) -> int:
        return self.sequences * self.context_length

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"


def peak_tensor_bytes(step: Step) -> float:
    """The largest of three moments: the loss, the end of backward, and the optimizer's step."""
    model, share = step.model, 1 / max(step.shards, 1)
    weights, in_blocks = 4 * count_parameters(model), 4 * block_matrix_weights(model)
    table = 4 * model.vocab_size * model.emb_dim
    # AdamW keeps two averages of each weight, and Muon one.
    state = share * (3 * weights - (in_blocks if step.muon else 0))
    gradients = share * weights
    held = bool(step.accumulating or step.ddp)  # DDP's gradients are views of its buckets
    # 03 gathers the output layer for the whole pass, and two blocks at a time.
    gathered = table + 2 * in_blocks / model.n_layers if step.shards else 0

    at_loss = held * gradients + gathered + _activations(step) + _loss(step, table)
    # A table's new gradient stands beside the old one. 03 also copies it, to send it.
    new_tables = 3 if step.shards else held + model.tie_head
    at_end = gradients + new_tables * table
    return state + max(at_loss, at_end, gradients + share * _optimizer(step, weights, table))


def _activations(step: Step) -> float:
    """What forward keeps for backward."""
    model, on, size = step.model, step.on, step.size
    width = step.tokens * model.emb_dim
    if model.arch == "qwen3":  # in bytes for each token and each unit of width
        kept = 17 * size + (24 if on.native_layers else 32)
    else:
        kept = 14 * size + (8 if on.native_layers else 24 + 8 * size)
        kept -= 4 * size * on.recompute_gelu
    mask = 1 if on.fast_dropout or not step.on_cpu else 4
    kept += 2 * mask * bool(model.drop_rate)
    scores = 0 if on.fused_attention else step.tokens * model.n_heads * step.context_length
    # Off a CPU, autocast runs softmax in fp32, and the next matmul keeps a 16-bit copy.
    per_score: float = size if step.on_cpu or size == 4 else 4 + size
    if model.drop_rate and model.arch == "gpt2":
        per_score += mask + (size if step.on_cpu or size == 4 else 0)
    if on.fast_dropout and size == 4 and not on.compile and model.arch == "gpt2":
        per_score = 0.5 + BLOCK / 2 / max(step.context_length, BLOCK)  # only half of the mask
    block = width * kept + scores * per_score
    weight_copies = 2 * block_matrix_weights(model) * (size == 2)
    if on.activation_checkpointing:
        return model.n_layers * 4 * width + block + weight_copies
    return model.n_layers * block + weight_copies + 8 * width


def _loss(step: Step, table: int) -> float:
    vocab, head_copy = step.model.vocab_size, table / 2 * (step.size == 2)
    if not step.tokens:
        return 0
    if step.on.chunked_loss:
        rows = min(step.tokens, CPU_CHUNK_TOKENS if step.on_cpu else GPU_CHUNK_TOKENS)
        if step.on_cpu and step.size == 4 and not step.on.onednn:
            rows = chunk_tokens(step.tokens, vocab, step.model.emb_dim)
        per_logit = step.size if step.on_cpu else 4 + 2 * (step.size == 2)
        return table + head_copy + rows * vocab * per_logit
    # Compiled, the logits and their gradient. Else log_softmax's output and two gradients too.
    return head_copy + step.tokens * vocab * (2 * step.size if step.on.compile else 12)


def _optimizer(step: Step, weights: int, table: int) -> float:
    largest = 4 * 4 * step.model.emb_dim**2
    stack = min(max(4 * STACK_ELEMENTS, largest), largest * step.model.n_layers)
    unfused = 2 * table if step.on_cpu else weights
    return max(5 * stack * step.muon, 0 if step.on.fused_optimizer else unfused)
