from torch import Tensor, nn

from ..kernels.onednn import onednn_available, onednn_linear, onednn_mm


class OneDNNLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(self, x)
