"""The plain Qwen3, against transformers' and against what its comments promise."""

from dataclasses import replace

import torch

from common.building.architectures import model_with
from common.formats.hf_names import to_hf
from common.model import KVCache
from common.qwen3 import Qwen3Model, init_as_identity
from helpers import QWEN, random_weights


def test_the_logits_are_transformers_with_and_without_a_cache():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 96, "head_dim": 16, "vocab_size": 257}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    theirs, weights = Qwen3ForCausalLM(Qwen3Config(**sizes, **counts)), random_weights(QWEN)
    theirs.load_state_dict(to_hf(QWEN, weights))
    ours, tokens, caches = (
        model_with(QWEN, weights),
        torch.randint(257, (2, 16)),
        [KVCache(16), KVCache(16)],
    )
    with torch.no_grad():
        expected = theirs(tokens).logits
        cached = torch.cat([ours.hidden(part, caches) for part in tokens.split(8, dim=1)], 1)
        for logits in (ours(tokens), ours.logits(cached)):
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_each_block_starts_by_adding_nothing_and_no_token_by_predicting_itself():
    model = Qwen3Model(replace(QWEN, emb_dim=512, tie_head=True))
    init_as_identity(model)
    x, tokens = torch.randn(2, 16, 512), torch.randint(257, (2, 16))
    assert all(torch.equal(block(x), x) for block in model.trf_blocks)
    assert 0 < model(tokens).max() < 8


def test_both_halves_of_a_block_drop_out_in_training():
    block, x = Qwen3Model(replace(QWEN, drop_rate=0.5)).trf_blocks[0], torch.randn(8, 16, 32)
    assert 0.2 < (block(x) == x).float().mean() < 0.3  # a quarter is dropped by both
