"""What other programs will compute from exported weights. An edited model may compute otherwise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import ModelConfig
from ..model import State
from ..support.errors import UserError
from .architectures import model_with


class _Recorded(dict):
    """Weights that note which of them were read."""

    def __init__(self, weights: State) -> None:
        super().__init__(weights)
        self.unread = set(weights)

    def __getitem__(self, name: str) -> Tensor:
        self.unread.discard(name)
        return super().__getitem__(name)


@torch.no_grad()
def refuse_edited(cfg: ModelConfig, weights: State, label: str) -> None:
    count = min(cfg.context_length, 256)
    tokens = torch.randint(cfg.vocab_size, (1, count), generator=torch.Generator().manual_seed(0))
    ours, recorded = model_with(cfg, weights).eval()(tokens), _Recorded(weights)
    try:
        stock = stock_logits(cfg, recorded, tokens)
        difference = f"it has {min(recorded.unread)}" if recorded.unread else ""
        if not difference and (ours - stock).norm() > 1e-4 * stock.norm():
            difference = "its logits differ"
    except KeyError as error:
        difference = f"it lacks {error.args[0]}"
    except RuntimeError:
        difference = "its layers have other shapes"
    if difference:
        raise UserError(
            f"{label} is not a stock {cfg.arch} model ({difference}), so another program would "
            "compute something else from it. An edited model can be sampled and evaluated here, "
            "but not exported."
        )


def stock_logits(cfg: ModelConfig, w: State, tokens: Tensor) -> Tensor:
    gpt2, n = cfg.arch == "gpt2", tokens.shape[1]

    def linear(x: Tensor, name: str, bias: bool = gpt2) -> Tensor:
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"] if bias else None)

    def norm(x: Tensor, name: str) -> Tensor:
        if gpt2:
            return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)
        return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], 1e-6)

    def rope(x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        angles = torch.outer(torch.arange(n), 1e4 ** -(torch.arange(half) / half))
        turned = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], -1)

    x = w["tok_emb.weight"][tokens] + (w["pos_emb.weight"][:n] if gpt2 else 0)
    for block in (f"trf_blocks.{layer}" for layer in range(cfg.n_layers)):
        qkv = linear(norm(x, f"{block}.norm1"), f"{block}.att.qkv", cfg.qkv_bias)
        q, k, v = qkv.view(1, n, 3, cfg.n_heads, -1).permute(2, 0, 3, 1, 4)
        if not gpt2:
            q, k = rope(norm(q, f"{block}.att.q_norm")), rope(norm(k, f"{block}.att.k_norm"))
        context = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(context.transpose(1, 2).flatten(2), f"{block}.att.out_proj")
        y, ff = norm(x, f"{block}.norm2"), f"{block}.ff"
        if gpt2:
            y = F.gelu(
                linear(y, f"{ff}.layers.0"), approximate="none" if cfg.exact_gelu else "tanh"
            )
            x = x + linear(y, f"{ff}.layers.2")
        else:
            x = x + linear(F.silu(linear(y, f"{ff}.gate")) * linear(y, f"{ff}.up"), f"{ff}.down")
    return linear(norm(x, "final_norm"), "out_head", bias=False)
