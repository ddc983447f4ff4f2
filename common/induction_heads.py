"""First weights with which a Qwen3 model can already copy. copying.py then keeps them in use.

To continue "A B ... A" with B, two layers work together (Olsson et al., 2022). The first notes at
each token which one came before it. In the last, the second A looks for the token that has A in its
note, which is B, and repeats it. Such a head is called an induction head.

The factors in this file are untuned. They only let these heads outweigh the random weights.
"""

from typing import Any

import torch
from torch import Tensor

from .config import ModelConfig
from .model import GPTModel
from .qwen3 import rope_angles

ROPE_BASE = 100_000.0  # so that over half of a head's features hardly turn within a window
COPYING_HEADS = 2
SHARPNESS = 1.7  # QK-norm's first gain, which lets a head attend to one token alone


@torch.no_grad()
def wire_induction_heads(model: GPTModel) -> None:
    cfg, embedding = model.cfg, model.tok_emb.weight
    # Layers talk through the shortcut. Directions in it that are at right angles do not disturb
    # each other, so a set of them, (head_dim, emb_dim), is like a named slot for one message.
    directions = torch.linalg.qr(torch.randn(cfg.emb_dim, cfg.emb_dim)).Q
    identity, note, *spare = directions.split(cfg.head_size)
    # All tokens get one direction in common, from which a head can make the same query for each.
    shared = directions[-1]
    embedding += 0.7 * embedding.norm(dim=1).mean() * shared

    first, last = model.trf_blocks[0].att, model.trf_blocks[-1].att
    query, key = _look_one_token_back(shared, cfg)
    _set_head(first, 0, query, key, reads=identity, writes=note)
    # The query is "which token am I?", and the key is "which token came before me?". They use only
    # the features that RoPE hardly turns, so that the distance between the two does not matter.
    is_slow = (torch.arange(cfg.head_size // 2) >= cfg.head_size * 3 // 16).repeat(2)[:, None]
    for head, slot in enumerate(spare[:COPYING_HEADS]):
        _set_head(last, head, is_slow * identity, is_slow * note, reads=slot, writes=slot)


def _look_one_token_back(shared: Tensor, cfg: ModelConfig) -> tuple[Tensor, Tensor]:
    """The weights of a query and a key. Each key is the query, turned by one position. Once RoPE
    has turned both, a query therefore lines up best with the key just before it."""
    angles = rope_angles(1, 1, cfg.head_size, shared.device, cfg)[0]  # (head_dim / 2,)
    is_fast = torch.arange(len(angles)) < cfg.head_size // 8  # these tell neighbours apart
    query = torch.cat([is_fast, 0 * is_fast])
    key = torch.cat([is_fast * angles.cos(), is_fast * angles.sin()])
    return 2 * query.outer(shared), 2 * key.outer(shared)


def _set_head(
    layer: Any, head: int, query: Tensor, key: Tensor, reads: Tensor, writes: Tensor
) -> None:
    """The head takes one slot of the token that it attends to, and adds that to a slot of its own
    token. All four tensors are (head_dim, emb_dim)."""
    queries, keys, values = layer.qkv.weight.view(3, layer.n_heads, *query.shape)
    queries[head], keys[head], values[head] = query, key, 0.6 * reads
    layer.out_proj.weight.split(len(query), dim=1)[head].copy_(0.3 * writes.T)
    layer.q_norm.weight.fill_(SHARPNESS)
    layer.k_norm.weight.fill_(SHARPNESS)
