"""The chapter's exercises. Rewrite each function's body, until its check passes:

pytest tests/exercises/checks.py -k roofline
"""

import torch
from torch import Tensor, nn


def roofline(tokens: int, d_in: int, d_out: int, flop_rate: float, byte_rate: float) -> float:
    """The least seconds that nn.Linear(d_in, d_out, bias=False) needs for a forward pass.

    The rates are in FLOPs and bytes a second, and a number takes 4 bytes.
    """
    # Your turn: this knows only the compute limit. The input, weights and output must also move.
    return 2 * tokens * d_in * d_out / flop_rate


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal attention for one head. Each tensor is (num_tokens, head_dim)."""
    # Your turn: never hold the scores of more than 64 queries, or score keys that all 64 mask.
    scores = queries @ keys.T / keys.shape[1] ** 0.5
    future_mask = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future_mask, -torch.inf).softmax(-1) @ values


def shorten(x: Tensor, limit: float) -> Tensor:
    """The vector x, shrunk to a length of `limit` if it is longer."""
    # Your turn: get the same result without letting Python see a tensor's value.
    if x.norm() > limit:
        return x * limit / x.norm()
    return x


def accumulate(model: nn.Module, inputs: Tensor, targets: Tensor, micro_batch_size: int) -> None:
    """Give the model's weights the gradients of the whole batch's mean loss."""
    # Your turn: keep the activations of at most micro_batch_size sequences at a time.
    logits = model(inputs)  # without targets, as in the book
    nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
