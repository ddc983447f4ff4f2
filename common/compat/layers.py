"""Release 0.1's layers.py and matmul.py. The layers are in model.py now."""

from torch import Tensor, nn

from ..config import Speedups
from ..kernels.dropout import fast_dropout
from ..kernels.onednn import onednn_available, onednn_linear, onednn_mm
from ..model import GELU, FeedForward, KVCache, LayerNorm, MultiHeadAttention, TransformerBlock


class OneDNNLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(self, x)


class FastDropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return fast_dropout(self, x)


def layer_norm(width: int, speedups: Speedups) -> nn.LayerNorm:
    return (nn.LayerNorm if speedups.native_layers else LayerNorm)(width)


def linear(d_in: int, d_out: int, speedups: Speedups, bias: bool = True) -> nn.Linear:
    return (OneDNNLinear if speedups.onednn else nn.Linear)(d_in, d_out, bias)


def dropout(rate: float, speedups: Speedups) -> nn.Dropout:
    return (FastDropout if speedups.fast_dropout else nn.Dropout)(rate)
