"""Checks of your work in ch05_training_speed/exercises.py. They run only if this file is named."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from bench.live_tensors import LiveTensors
from ch05_training_speed import exercises
from common.measure.counts import StepCounter
from common.model import GPTModel


@pytest.fixture
def yours():
    return exercises


def test_roofline(yours):
    for tokens, limit in [(1024, "compute"), (1, "memory traffic"), (9, "memory traffic")]:
        x, weight = torch.ones(tokens, 128), torch.ones(512, 128)
        with StepCounter() as counter:
            F.linear(x, weight)
        [matmul] = counter.kernels
        least = max(matmul.flops / 100e9, matmul.bytes_moved / 10e9)
        hint = f"For {tokens} token(s), the limit is {limit}: {matmul}"
        assert yours.roofline(tokens, 128, 512, 100e9, 10e9) == pytest.approx(least), hint


def test_attention(yours):
    n, head_dim = 1000, 8  # the last group of queries is short
    queries, keys, values = torch.randn(3, n, head_dim)
    with StepCounter() as counter, LiveTensors() as live:
        context = yours.attention(queries, keys, values)
    with FlopCounterMode(display=False) as flops:
        yours.attention(queries, keys, values)
    expected = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    assert torch.allclose(context, expected, atol=1e-5), "The context vectors have changed."
    assert not any("dot_product" in k.name for k in counter.kernels), "Write it yourself."
    assert live.peak < 4 * n * n / 2, "Too many scores are in memory at once."
    assert flops.get_total_flops() < 0.6 * 4 * n * n * head_dim, "Leave out the masked keys."


def test_shorten(yours):
    for x, expected in [([3, 4], [1.2, 1.6]), ([0.3, 0.4], [0.3, 0.4]), ([0, 0], [0, 0])]:
        assert yours.shorten(torch.tensor(x).float(), 2.0).tolist() == pytest.approx(expected)
    try:
        yours.shorten(torch.ones(2, device="meta"), 2.0)  # a tensor with a shape, but no values
    except RuntimeError as error:
        raise AssertionError("Python still asks for a tensor's value.") from error


def test_accumulate(yours):
    config = {"vocab_size": 50, "context_length": 8, "emb_dim": 16, "n_heads": 2, "n_layers": 1}
    model, (inputs, targets) = GPTModel(config | {"drop_rate": 0.0}), torch.randint(50, (2, 7, 8))
    expected = torch.autograd.grad(model(inputs, targets), list(model.parameters()))
    waiting, most = [], []  # the sequences that have gone forward, but not yet backward

    def count(layer, args, output):
        waiting.append(len(output))
        most.append(sum(waiting))
        output.register_hook(lambda gradient: waiting.remove(len(gradient)))

    model.tok_emb.register_forward_hook(count)
    yours.accumulate(model, inputs, targets, 3)
    assert max(most) <= 3, "The activations of too many sequences are kept at once."
    for weight, gradient in zip(model.parameters(), expected, strict=True):
        hint = "The gradients differ. Do 3 + 3 + 1 sequences each get their right share?"
        assert torch.allclose(weight.grad, gradient, atol=1e-6), hint
