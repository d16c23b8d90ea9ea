"""Backbones. Each gives three maps of `channels`, sized `ceil(input / stride)` for each of `strides`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from weave_fusion import TimmFeatures
from weaveface.errors import InputError
from weaveface.model.layers import conv_norm
from weaveface.model.pixels import MEAN_BGR, channel_constant

_SMALLEST_TIMM_INPUT = 96  # Models that do not pad, such as Inception, have nothing left of a smaller image.


def map_size(pixels: Any, stride: int) -> int:
    return (pixels - 1) // stride + 1


class _Stages(nn.Module):
    strides: Sequence[int] = (8, 16, 32)
    channels: Sequence[int]
    stem: nn.Module
    stages: nn.ModuleList

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Residual(nn.Module):
    def __init__(self, channels: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.first = conv_norm(channels, channels, 3, stride, activation=nn.ReLU(inplace=True), dilation=dilation)
        self.second = conv_norm(channels, channels, 3)
        self.shortcut = conv_norm(channels, channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x)) + self.shortcut(x)


class EResNet(_Stages):
    """The backbone of EResFD (Jeong et al., WACV 2024): a deep ResNet, 16 channels wide."""

    channels = (16, 16, 16)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            conv_norm(3, 8, 5, stride=4),
            conv_norm(8, 8, 3, activation=nn.ReLU(inplace=True)),
            conv_norm(8, 16, 3, activation=nn.ReLU(inplace=True)),
            Residual(16),
        )
        self.stages = nn.ModuleList(nn.Sequential(Residual(16, 2), Residual(16), Residual(16)) for _ in range(3))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.BatchNorm2d):
                nn.init.constant_(module.weight, 0.5)


class SlimResNet(_Stages):
    """A ResNet that widens as its maps shrink. A CPU does several times more work a second here than in a MobileNet."""

    channels = (32, 64, 80)
    _DILATIONS = ((1, 1, 1), (1, 1, 2), (1, 2, 4))  # The last stage must see across a face of 800 pixels.

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            conv_norm(3, 16, 5, stride=4, activation=nn.ReLU(inplace=True)),
            conv_norm(16, 16, 3, activation=nn.ReLU(inplace=True)),
        )
        self.stages = nn.ModuleList(
            nn.Sequential(conv_norm(narrow, wide, 3, 2), *(Residual(wide, dilation=each) for each in dilations))
            for (narrow, wide), dilations in zip(pairwise((16, *self.channels)), self._DILATIONS, strict=True)
        )


def _separable_stage(widths: Sequence[int], stride: int = 2) -> nn.Sequential:
    layers = []
    for index, (narrow, wide) in enumerate(pairwise(widths)):
        layers.append(conv_norm(narrow, narrow, 3, 1 if index else stride, narrow, nn.LeakyReLU(0.1, inplace=True)))
        layers.append(conv_norm(narrow, wide, 1, activation=nn.LeakyReLU(0.1, inplace=True)))
    return nn.Sequential(*layers)


class MobileNetV1(_Stages):
    """MobileNetV1 at a quarter of its width, with leaky ReLUs as in RetinaFace."""

    channels = (64, 128, 256)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            conv_norm(3, 8, 3, stride=2, activation=nn.LeakyReLU(0.1, inplace=True)),
            _separable_stage([8, 16], stride=1),
            _separable_stage([16, 32, 32]),
        )
        self.stages = nn.ModuleList(map(_separable_stage, ([32, 64, 64], [64] + [128] * 6, [128, 256, 256])))


class TimmBackbone(nn.Module):
    """A timm pyramid that takes this network's pixels, at any size."""

    def __init__(self, name: str, pretrained: bool) -> None:
        import timm

        super().__init__()
        # A name comes from a weights file too, where "hf-hub:..." must not start a download.
        if ":" in name or not timm.is_model(name):
            raise InputError(f"unknown backbone {name!r}: choose {', '.join(BACKBONES)} or a model of timm")
        self.features = TimmFeatures(name, levels=3, pretrained=pretrained)
        self.channels, self.strides = self.features.channels, self.features.strides
        defaults: Any = self.features.body.pretrained_cfg
        self.fixed_size = tuple(defaults["input_size"][1:]) if defaults.get("fixed_input_size") else None
        self.shift = channel_constant(tuple(a - 255 * b for a, b in zip(MEAN_BGR[::-1], defaults["mean"], strict=True)))
        self.scale = channel_constant(tuple(1 / (255 * std) for std in defaults["std"]))

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        unit = self.strides[-1]
        pixels = (images.flip(1) + self.shift) * self.scale
        if self.fixed_size:
            maps = self._by_tiles(pixels, *self.fixed_size)
        else:
            maps = self.features(_pad_to_multiple(pixels, unit, unit))
        # Backbones round their sizes in different ways; a negative padding crops.
        return [
            F.pad(x, (0, map_size(width, stride) - x.shape[3], 0, map_size(height, stride) - x.shape[2]))
            for x, stride in zip(maps, self.strides, strict=True)
        ]

    def _by_tiles(self, pixels: Tensor, height: int, width: int) -> list[Tensor]:
        """Runs a backbone that is built for one size, such as Swin, on tiles of that size."""
        pixels = _pad_to_multiple(pixels, height, width)
        grid = {"rows": pixels.shape[2] // height, "columns": pixels.shape[3] // width}
        tiles = rearrange(pixels, "b c (rows h) (columns w) -> (b rows columns) c h w", **grid)
        return [
            rearrange(x, "(b rows columns) c h w -> b c (rows h) (columns w)", **grid) for x in self.features(tiles)
        ]


def _pad_to_multiple(x: Tensor, height: int, width: int) -> Tensor:
    rows, columns = (
        map_size(torch.sym_max(size, _SMALLEST_TIMM_INPUT), unit) * unit - size
        for size, unit in zip(x.shape[2:], (height, width), strict=True)
    )
    return F.pad(x, (0, columns, 0, rows))


BACKBONES = {"eresnet": EResNet, "slim_resnet": SlimResNet, "mobilenetv1_025": MobileNetV1}


def build_backbone(name: str, pretrained: bool) -> _Stages | TimmBackbone:
    if name not in BACKBONES:
        return TimmBackbone(name, pretrained)
    if pretrained:
        raise InputError(f"{name} has no pretrained weights: only timm's backbones do")
    return BACKBONES[name]()
