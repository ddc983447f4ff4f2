"""Compute the opening that a batch's sequences share, such as a system prompt, only once.

No token looks ahead, so equal openings have equal activations. The first sequence's go into a KV
cache, as in sampling, and every sequence goes on from a copy. Backward adds up what the copies got.
"""

import torch
from torch import Tensor, nn

from ..edits.fingerprints import edit_fingerprint
from ..edits.stock import replace_method, why_edited
from ..model import GPTModel, KVCache

FEWEST_SAVED = 64  # tokens. Fewer do not pay for reading all the weights a second time.


def share_prefix(model: nn.Module) -> None:
    replace_method(model, GPTModel, "hidden", hidden_sharing_prefix, "share_prefix", {}, _why_not)


def _why_not(model: GPTModel) -> str:
    return "KVCache was edited" if edit_fingerprint(KVCache) else why_edited(model)


def hidden_sharing_prefix(
    model: GPTModel, in_idx: Tensor, caches: list[KVCache] | None = None
) -> Tensor:
    plain, (b, n) = type(model).hidden, in_idx.shape
    shared = int((in_idx == in_idx[0]).all(0)[:-1].cumprod(0).sum())
    if caches or shared * (b - 1) < FEWEST_SAVED or _drops_out(model):
        return plain(model, in_idx, caches)
    caches = [KVCache(n) for _ in model.trf_blocks]
    opening = plain(model, in_idx[:1, :shared], caches)  # (1, shared, emb_dim)
    for cache in caches:
        cache.store = cache.store.repeat(1, b, 1, 1, 1)
    return torch.cat([opening.expand(b, -1, -1), plain(model, in_idx[:, shared:], caches)], 1)


def _drops_out(model: GPTModel) -> bool:
    """Then each sequence needs masks of its own."""
    return any(isinstance(m, nn.Dropout) and m.training and m.p for m in model.modules())
