"""Edits that a reader might make. Few would show on a short sample input in evaluation mode."""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm


def first(model):
    return model.trf_blocks[0]


def widening(model):
    ff = first(model).ff
    return ff.layers[0] if hasattr(ff, "layers") else ff.up


def narrowing(model):
    ff = first(model).ff
    return ff.layers[2] if hasattr(ff, "layers") else ff.down


def after(layer, method, change):
    """Override one method of one layer, in a subclass that calls the original."""
    kind = type(layer)
    plain = getattr(kind, method)
    wrapped = lambda self, *inputs: change(self, plain(self, *inputs), *inputs)  # noqa: E731
    layer.__class__ = type("Mine", (kind,), {method: wrapped})


def dropout_in_the_feed_forward(model):
    after(first(model).ff, "forward", lambda self, y, x: F.dropout(y, 0.5, self.training))


def a_branch_that_starts_at_zero(model):
    first(model).ff.branch = nn.Parameter(torch.zeros(32, 32))
    after(first(model).ff, "forward", lambda self, y, x: y + x @ self.branch)


def an_auxiliary_loss(model):
    after(model, "loss", lambda self, loss, x, targets: loss + 1e-3 * x.abs().mean())


def a_z_loss(model):
    def loss(self, x, targets):
        logits = self.logits(x).flatten(0, 1)
        return (
            F.cross_entropy(logits, targets.flatten()) + 1e-4 * logits.logsumexp(1).square().mean()
        )

    model.loss = MethodType(loss, model)


def a_long_window(model):
    after(first(model).att, "causal_mask", lambda self, m, n, d: m | torch.ones_like(m).tril(-260))


def a_long_window_in_the_stored_mask(model):
    allowed = torch.ones(300, 300).tril().triu(-260).bool()
    first(model).att.mask = ~allowed


def only_in_backward(model):
    after(first(model).norm2, "forward", lambda self, y, x: 3 * y - 2 * y.detach())


def a_backward_hook(model):
    narrowing(model).register_full_backward_hook(lambda layer, grads, _: (2 * grads[0],))


def only_after_some_steps(model):
    def later(self, y, *inputs):
        self.calls = getattr(self, "calls", 0) + 1
        return y * (1 + (self.calls > 2))

    after(first(model).att, "attend", later)


def a_subclass_as_the_head(model):
    after(model.out_head, "forward", lambda self, y, x: 30 * torch.tanh(y / 30))


def a_hook_on_the_head(model):
    model.out_head.register_forward_hook(lambda layer, x, y: y - y.max() / 2 * y.sigmoid())


def a_head_with_a_bias(model):
    model.out_head = nn.Linear(32, 257)


def a_normalised_head(model):
    weight_norm(model.out_head)


def a_cap_on_the_logits(model):
    after(model, "logits", lambda self, y, x: 30 * torch.tanh(y / 30))


def the_head_used_directly(model):
    def forward(self, in_idx, targets=None):
        logits = self.out_head(self.hidden(in_idx))
        return logits if targets is None else F.cross_entropy(logits.mT, targets)

    model.forward = MethodType(forward, model)


def the_head_read_before_the_loss(model):
    def hidden(self, *inputs):
        x = type(self).hidden(self, *inputs)
        return x + 50 * self.out_head(x).softmax(-1) @ self.out_head.weight

    model.hidden = MethodType(hidden, model)


def a_hook_on_the_heads_gradient(model):
    rows = torch.arange(len(model.out_head.weight))[:, None]
    model.out_head.weight.register_hook(lambda gradient: gradient * (rows % 2))


def a_subclass_of_linear(model):
    after(narrowing(model), "forward", lambda self, y, x: y / 2)
    after(widening(model), "forward", lambda self, y, x: y + 1)


def another_activation(model):
    if hasattr(first(model).ff, "layers"):
        first(model).ff.layers[1] = nn.ReLU()
    else:
        first(model).att.q_norm = nn.Identity()


def another_epsilon(model):
    for norm in (m for m in first(model).modules() if hasattr(m, "eps")):
        norm.eps = 0.3


def another_dropout_of_the_scores(model):
    first(model).att.dropout = nn.Threshold(0.002, 0.0)


def a_layer_that_keeps_statistics(model):
    first(model).norm1 = nn.Sequential(
        nn.Flatten(0, 1), nn.BatchNorm1d(32), nn.Unflatten(0, (2, -1))
    )


def a_hook_on_an_inner_norm(model):
    getattr(first(model).att, "k_norm", first(model).norm1).register_forward_hook(
        lambda *a: a[2] * 2
    )


def a_block_under_autocast(model):
    def forward(self, *inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return type(self).forward(self, *inputs).float()

    first(model).ff.forward = MethodType(forward, first(model).ff)


HELPERS = (first, widening, narrowing, after)
EDITS = [f for f in globals().copy().values() if getattr(f, "__module__", "") == __name__]
EDITS = [edit for edit in EDITS if edit not in HELPERS]
