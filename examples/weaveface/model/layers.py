"""The convolution and norm that most blocks are made of."""

from collections import OrderedDict

from torch import nn


def conv_norm(
    channels: int,
    out_channels: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    activation: nn.Module | None = None,
    dilation: int = 1,
) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(channels, out_channels, kernel, stride, kernel // 2 * dilation, dilation, groups, bias=False),
        norm=nn.BatchNorm2d(out_channels),
    )
    if activation is not None:
        layers["activation"] = activation
    return nn.Sequential(layers)
