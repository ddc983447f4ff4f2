"""The tuned attention, dropout and RoPE, against the plain forms."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from common.config import Speedups
from common.kernels.attention import blockwise_attend
from common.kernels.dropout import draw_mask, fast_dropout
from common.measure.cards import find_card
from common.model import MultiHeadAttention, future
from common.precision import choose_precision
from helpers import QWEN, SMALL, random_weights, sped_up


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_blockwise_attention_equals_the_plain_one_with_the_same_mask(rate):
    qkv = torch.randn(3, 2, 2, 300, 8, dtype=torch.float64, requires_grad=True)
    layer = MultiHeadAttention(replace(SMALL, drop_rate=rate))
    torch.manual_seed(1)
    ours = blockwise_attend(layer, *qkv)
    torch.manual_seed(1)
    keep, factor = draw_mask((2, 2, 300, 300), rate, qkv.device) if rate else (1, 1)
    scores = (qkv[0] @ qkv[1].mT / 8**0.5).masked_fill(future(300), -torch.inf)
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
