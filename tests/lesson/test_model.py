"""The plain GPT, against the book's own model and against what its comments promise."""

from dataclasses import replace

import pytest
import torch

from common.formats.book_format import book_config, to_book
from common.model import GPTModel, KVCache, init_like_gpt2
from helpers import SMALL, random_weights


@pytest.mark.parametrize("training", [False, True])
def test_the_model_is_the_books_even_in_where_it_drops_out(training):
    from llms_from_scratch import ch04

    cfg, weights, tokens = (
        replace(SMALL, drop_rate=0.3),
        random_weights(),
        torch.randint(257, (2, 16)),
    )
    ours, books = GPTModel(cfg), ch04.GPTModel(book_config(cfg))
    ours.load_state_dict(weights)
    books.load_state_dict(to_book(cfg, weights))
    logits = []
    for model in (ours, books):
        torch.manual_seed(1)
        logits.append(model.train(training)(tokens))
    torch.testing.assert_close(*logits)


def test_a_cache_gives_the_hidden_states_of_the_whole_sequence():
    model, tokens, caches = GPTModel(SMALL), torch.randint(257, (2, 16)), [KVCache(16), KVCache(16)]
    with torch.no_grad():
        parts = [model.hidden(part, caches) for part in tokens.split([5, 1, 10], dim=1)]
        torch.testing.assert_close(torch.cat(parts, 1), model.hidden(tokens))


def test_a_tied_head_is_the_embedding():
    model = GPTModel(replace(SMALL, tie_head=True))
    assert model.out_head.weight is model.tok_emb.weight


def test_the_initial_spreads_are_those_of_transformers_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    ours = GPTModel(replace(SMALL, emb_dim=128, n_layers=8))
    ours.added = torch.nn.Parameter(torch.zeros(3, 3))
    init_like_gpt2(ours)
    theirs = GPT2LMHeadModel(
        GPT2Config(n_embd=128, n_layer=8, n_head=2, vocab_size=257)
    ).transformer
    a, b = ours.trf_blocks[3], theirs.h[3]
    pairs = [
        (a.att.qkv, b.attn.c_attn),
        (a.att.out_proj, b.attn.c_proj),
        (ours.tok_emb, theirs.wte),
    ]
    for mine, reference in [*pairs, (a.ff.layers[0], b.mlp.c_fc), (a.ff.layers[2], b.mlp.c_proj)]:
        assert mine.weight.std().item() == pytest.approx(reference.weight.std().item(), rel=0.05)
    assert not a.att.out_proj.bias.any() and not ours.added.any()
