"""The convolution and norm that most blocks are made of."""

from collections import OrderedDict
from typing import Any

from torch import nn


class _ConvNorm(nn.Sequential):
    pass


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
    return _ConvNorm(layers)


def fold_norms(network: nn.Module) -> None:
    """Merges each `conv_norm`'s BatchNorm into its convolution, for good. The network must be in eval mode."""
    blocks: list[Any] = [module for module in network.modules() if isinstance(module, _ConvNorm)]
    for block in blocks:
        block.conv = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
        del block.norm
