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
        # With the channels last in shape too, the reductions' gradients come in the layout that the rest has.
        x = x.permute(0, 2, 3, 1)
        pooled = torch.stack([x.mean((1, 2)), x.amax((1, 2))])
        gated = x * self.channel_gate(pooled).sum(0).sigmoid()[:, None, None]
        spatial = self.spatial_gate(torch.stack([gated.amax(3), gated.mean(3)], dim=1)).sigmoid()
        return torch.addcmul(x, gated, spatial[:, 0, :, :, None]).relu_().permute(0, 3, 1, 2)
