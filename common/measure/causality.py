"""Find out whether a model can see the tokens that it is meant to predict.

Change the end of one row of a batch. No logit before that place may move, nor any in the other row.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..model import GPTModel
from ..precision import Precision

MOST_TOKENS = 128
# A change of this share of the highest logit may be rounding. In fp8, all tokens share one scale.
ROUNDING = {"fp32": 1e-4, "tf32": 4e-3, "fp16": 4e-3, "bf16": 0.03, "fp8": 0.25}


def find_leak(model: GPTModel, length: int, precision: Precision, training: bool = False) -> str:
    """What a logit depends on although it must not, or "". The model is left as it was."""
    length, vocab_size = min(length, MOST_TOKENS), model.cfg.vocab_size
    device = next(model.parameters()).device
    tokens = torch.randint(vocab_size, (2, length), generator=torch.Generator().manual_seed(0))

    def logits_of(batch: Tensor) -> Tensor:
        with _undisturbed(model, device), torch.set_grad_enabled(training), precision.autocast():
            for layer in model.modules():
                layer.training &= training and not isinstance(layer, nn.Dropout)
            return model(batch.to(device)).detach().float().nan_to_num()  # (2, length, vocab_size)

    before = logits_of(tokens)
    noise = (logits_of(tokens) - before).abs().max()  # an edit may have randomness of its own
    limit = ROUNDING[precision.name] * before.amax(-1).abs().max() + 4 * noise
    # A layer that pools neighbouring tokens leaks only within a pool, so cut at several places.
    for row, cut in ((0, 1), (1, length // 2 + 1), (0, length - 1), (1, 0)):
        changed = tokens.clone()
        changed[row, cut:] = (tokens[row, cut:] + vocab_size // 2) % vocab_size
        moved = (logits_of(changed) - before).abs().amax(-1) > limit  # (2, length)
        if moved[row, :cut].any():
            return "a later token"
        if moved[1 - row].any():
            return "another row of the batch"
    return ""


@contextmanager
def _undisturbed(model: GPTModel, device: torch.device) -> Iterator[None]:
    """Put back whatever a pass may change: random states, layers' attributes, and buffers."""
    attributes = [(kept, dict(kept)) for m in model.modules() for kept in (vars(m), m._buffers)]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    python_state = random.getstate()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python_state)
    for kept, before in attributes:
        kept.clear()
        kept.update(before)
    for buffer, value in buffers:
        if not torch.equal(buffer, value):  # a constant may be a view that cannot be written to
            buffer.detach().copy_(value)
