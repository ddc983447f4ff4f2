"""faster.py's functions on the book's own GPTModel."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from llms_from_scratch import ch04

from bench.live_tensors import LiveTensors
from common import faster
from helpers import relative_error

CONFIG = {"vocab_size": 257, "context_length": 128, "emb_dim": 32, "n_heads": 4, "n_layers": 2}
CONFIG |= {"drop_rate": 0.0, "qkv_bias": True}
SAVE_MEMORY = [faster.use_native_layers, faster.fuse_attention, faster.chunk_loss]
SAVE_MEMORY += [faster.recompute_gelu, faster.checkpoint_blocks]


def books_model(**changes):
    model = ch04.GPTModel(CONFIG | changes)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def loss_and_bytes_kept(model, inputs, targets, gives_the_loss=False):
    with LiveTensors() as live:
        if gives_the_loss:
            loss = model(inputs, targets)
        else:
            loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    kept = live.total
    loss.backward()
    return loss, kept


@pytest.mark.parametrize("transforms", [*([one] for one in SAVE_MEMORY), SAVE_MEMORY])
def test_each_acts_and_changes_no_loss_or_gradient(transforms):
    plain, batch = books_model(), torch.randint(257, (2, 8, 128))
    fast, exact = copy.deepcopy(plain), copy.deepcopy(plain).double()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for transform in transforms:
            transform(fast)
        loss, kept = loss_and_bytes_kept(fast, *batch, faster.chunk_loss in transforms)
    assert kept < 0.95 * loss_and_bytes_kept(plain, *batch)[1]
    assert relative_error(loss, loss_and_bytes_kept(exact, *batch)[0]) < 1e-6
    for ours, theirs in zip(fast.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.float(), rtol=1e-3, atol=1e-6)
    assert fast.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("transform", [faster.pad_vocabulary, faster.make_masks_on_the_fly])
def test_one_that_cannot_act_says_so(transform):
    with pytest.warns(UserWarning, match="is left off, as this model"):
        transform(books_model())


@pytest.mark.parametrize("transform", SAVE_MEMORY)
def test_each_says_so_if_the_model_is_not_the_books(transform):
    with pytest.warns(UserWarning, match="no layer of the book's class"):
        transform(torch.nn.Sequential(torch.nn.Linear(2, 2)))


def test_an_edited_layer_keeps_running_and_is_named():
    class GELU(torch.nn.Module):
        def forward(self, x):
            return x.relu()

    model, tokens = books_model().eval(), torch.randint(257, (2, 16))
    model.trf_blocks[1].ff.layers[1] = GELU()
    model.trf_blocks[0].att.mask.zero_()
    before = model(tokens)
    with pytest.warns(UserWarning, match="in trf_blocks.1.ff.layers.1, as its code is not"):
        faster.use_native_layers(model)
    with pytest.warns(UserWarning, match="in trf_blocks.0.att, as its mask was edited"):
        faster.fuse_attention(model)
    torch.testing.assert_close(model(tokens), before)


def test_a_loop_that_cannot_use_a_speed_up_is_told():
    model = books_model(drop_rate=0.1)
    faster.chunk_loss(model)
    faster.fuse_attention(model)
    with pytest.warns(UserWarning, match="is left off") as said:
        model(torch.randint(257, (2, 16)))
    assert all(word in " ".join(str(w.message) for w in said) for word in ("targets", "dropout"))
