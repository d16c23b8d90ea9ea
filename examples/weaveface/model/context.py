"""The blocks between the neck and the heads."""

import torch
from einops import rearrange
from torch import Tensor, nn

from weave_fusion import DCNv3
from weaveface.model.layers import conv_norm


class CCPM(nn.Module):
    """Context from one, three and five deformable convolutions in a row, side by side."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half, quarter = channels // 2, channels // 4
        self.near = nn.Sequential(DCNv3(channels, half))
        self.middle = nn.Sequential(DCNv3(half, quarter), DCNv3(quarter, quarter))
        self.far = nn.Sequential(DCNv3(quarter, quarter), DCNv3(quarter, quarter))

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(x.permute(0, 2, 3, 1))
        middle = self.middle(near)
        return torch.cat([near, middle, self.far(middle)], dim=-1).permute(0, 3, 1, 2)


def separable_block(channels: int) -> nn.Sequential:
    return nn.Sequential(
        conv_norm(channels, channels, 3, groups=channels),
        conv_norm(channels, channels, 1, activation=nn.ReLU(inplace=True)),
    )


class ShuffleBlock(nn.Module):
    """Puts the even channels before the odd ones, then mixes them through a depthwise bottleneck."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.reduce = conv_norm(channels, half, 1)
        self.depthwise = conv_norm(half, half, 3, groups=half)
        self.expand = conv_norm(half, channels, 1, activation=nn.ReLU(inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        shuffled = rearrange(x, "b (c parity) h w -> b h w (parity c)", parity=2).permute(0, 3, 1, 2)
        return self.expand(self.depthwise(self.reduce(shuffled)))
