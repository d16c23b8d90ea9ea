"""CBAM (Woo et al., ECCV 2018) around a residual connection."""

import torch
from torch import Tensor, nn

from weaveface.model.layers import conv_norm


class ResidualCBAM(nn.Module):
    """ReLU(x + CBAM(x)), where CBAM gates the channels and then the positions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 16, 1)
        self.channel_gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
        self.spatial_gate = conv_norm(2, 1, 7, momentum=0.01)

    def forward(self, x: Tensor) -> Tensor:
        pooled = torch.stack([x.mean((2, 3)), x.amax((2, 3))])
        gated = x * self.channel_gate(pooled).sum(0).sigmoid()[..., None, None]
        spatial = self.spatial_gate(torch.stack([gated.amax(1), gated.mean(1)], dim=1)).sigmoid()
        return torch.addcmul(x, gated, spatial).relu_()
