"""The tuned attention, dropout and RoPE, against the plain forms."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from common.config import Speedups
from common.kernels.attention import blockwise_attend
from common.kernels.dropout import draw_mask, fast_dropout
from common.kernels.one_token import one_token_linear
from common.kernels.onednn import onednn_available, onednn_linear
from common.lora import add_adapters
from common.measure.cards import find_card
from common.model import MultiHeadAttention, future_mask
from common.precision import choose_precision
from helpers import QWEN, SMALL, on_cpu, random_weights, relative_error, sped_up


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_blockwise_attention_equals_the_plain_one_with_the_same_mask(rate):
    qkv = torch.randn(3, 2, 2, 300, 8, dtype=torch.float64, requires_grad=True)
    layer = MultiHeadAttention(replace(SMALL, drop_rate=rate))
    torch.manual_seed(1)
    ours = blockwise_attend(layer, *qkv)
    torch.manual_seed(1)
    keep, factor = draw_mask((2, 2, 300, 300), rate, qkv.device) if rate else (1, 1)
    scores = (qkv[0] @ qkv[1].mT / 8**0.5).masked_fill(future_mask(300), -torch.inf)
    plain, push = (scores.softmax(-1) * keep * factor) @ qkv[2], torch.randn_like(ours)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, qkv, push)[0] for y in (ours, plain)))


def test_rope_from_the_table_equals_rope_computed():
    weights, tokens = random_weights(QWEN), torch.randint(257, (2, 20))
    plain = sped_up(QWEN, weights, Speedups())
    tabled = sped_up(QWEN, weights, Speedups(compile=True), choose_precision(find_card("A100")))
    assert "heads" in vars(tabled.trf_blocks[0].att) and tabled.weights().keys() == weights.keys()
    for length in (16, 20):  # the table has 16 rows
        torch.testing.assert_close(tabled(tokens[:, :length]), plain(tokens[:, :length]))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_fast_dropout_is_unbiased_in_every_quarter_of_a_draw(rate):
    dropped = fast_dropout(nn.Dropout(rate), torch.ones(100_000, 4))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert (torch.corrcoef(dropped.T) - torch.eye(4)).abs().max() < 0.02


@pytest.mark.skipif(not onednn_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8)])
def test_onednn_takes_a_tensor_with_no_rows(shape):
    layer, x = nn.Linear(8, 5), torch.randn(shape, requires_grad=True)
    y = onednn_linear(layer, x)
    y.sum().backward()
    assert y.shape == (*shape[:-1], 5) and x.grad.shape == shape
    assert layer.weight.grad.equal(torch.zeros(5, 8))


@pytest.mark.parametrize(
    ("cfg", "switch"),
    [
        (SMALL, "recompute_gelu"),
        (replace(SMALL, drop_rate=0.1), "fast_dropout"),
        (QWEN, "native_layers"),
        *[(SMALL, "onednn")] * onednn_available(),
    ],
)
def test_no_tuned_kernel_gives_a_wrong_second_derivative(cfg, switch):
    model = sped_up(cfg, random_weights(cfg), Speedups(**{switch: True}), on_cpu("fp32")).train()
    loss = model(*torch.randint(257, (2, 2, 16)))
    with pytest.raises(RuntimeError, match="--no-tuned-kernels"):
        torch.autograd.grad(loss, model.tok_emb.weight, create_graph=True)


def test_the_way_round_that_the_refusal_names_gives_the_right_second_derivative():
    weights, batch, products = random_weights(), torch.randint(257, (2, 2, 16)), []
    on = Speedups(native_layers=True, recompute_gelu=True, tuned_kernels=False)
    for model in (sped_up(SMALL, weights, on, on_cpu("fp32")), sped_up(SMALL, weights, Speedups())):
        [slope] = torch.autograd.grad(model(*batch), model.tok_emb.weight, create_graph=True)
        products += torch.autograd.grad(slope.square().sum(), model.tok_emb.weight)
    assert relative_error(*products) < 1e-4


def test_blockwise_attention_in_bf16_is_as_accurate_as_the_plain_one():
    qkv, push = torch.randn(3, 1, 2, 600, 16).bfloat16(), torch.randn(1, 2, 600, 16).bfloat16()
    layer, results = MultiHeadAttention(SMALL), []
    for attend, dtype in (
        (blockwise_attend, torch.bfloat16),
        (MultiHeadAttention.attend, torch.bfloat16),
        (MultiHeadAttention.attend, torch.float64),
    ):
        inputs = qkv.to(dtype, copy=True).requires_grad_()
        with on_cpu("bf16").autocast():
            context = attend(layer, *inputs)
        results.append([context, *torch.autograd.grad(context, inputs, push.to(dtype))[0]])
    for ours, plain, exact in zip(*results, strict=True):
        assert relative_error(ours, exact) < 1.5 * relative_error(plain, exact)


@pytest.mark.parametrize("d_out", [3, 32, 257])
@pytest.mark.parametrize("rank", [0, 2])
def test_one_token_through_a_stack_equals_the_layer_in_fp64(d_out, rank):
    layer, x = nn.Linear(8, d_out), torch.randn(1, 1, 8)
    expected = nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    if rank:
        add_adapters(layer, rank)
        expected += x.double() @ (nn.init.normal_(layer.lora_b) @ layer.lora_a).double().T
    with torch.no_grad():
        found = one_token_linear(layer, x, otherwise=None)
    torch.testing.assert_close(found, expected.float())
