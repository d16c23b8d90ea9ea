"""Feature pyramid necks with a fusion at every node."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from weave_fusion.modules.fusions import Fusion
from weave_fusion.modules.layout import Device, channels_last, in_format_of, neck_norm
from weave_fusion.modules.node import FusionNode
from weave_fusion.modules.projection import Projection
from weave_fusion.ops.checks import require_compatible, require_map, require_positive


class _Layer(nn.Module):
    """A top-down pass and, if it has nodes for one, a bottom-up pass. Each list of nodes runs finest first."""

    def __init__(self, top_down: Sequence[nn.Module], bottom_up: Sequence[nn.Module]) -> None:
        super().__init__()
        self.top_down, self.bottom_up = nn.ModuleList(top_down), nn.ModuleList(bottom_up)

    def forward(self, levels: Sequence[Tensor], coarsest: Tensor) -> list[Tensor]:
        """`coarsest` stands for the last level once the top-down pass has read it."""
        levels = list(levels)
        for level in reversed(range(len(self.top_down))):
            levels[level] = self.top_down[level](levels[level], levels[level + 1])
        levels[-1] = coarsest
        for level, node in enumerate(self.bottom_up, 1):
            levels[level] = node(levels[level], levels[level - 1])
        return levels


class _StridedNode(nn.Module):
    """PANet's bottom-up node, which learns its downsampling."""

    def __init__(self, width: int, node: Callable[..., FusionNode], factory: dict[str, Any]) -> None:
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(width, width, 3, 2, 1, **factory), neck_norm(width, **factory))
        self.node = node(resize="up")

    def forward(self, own: Tensor, finer: Tensor) -> Tensor:
        return self.node(own, self.conv(finer))


class Neck(nn.Module):
    """Maps a list of two or more feature maps, finest first, to maps of the same sizes with `out_channels` each.

    Args:
        in_channels: the channels of each input level.
        num_layers: how often the topology repeats. The default is the topology's own.
        fusion: a name in `FUSIONS`, or a callable from a channel count and `options` to a two-input module.
        options: for the fusion; see `WMF` and `WMF2`.
    """

    default_layers: ClassVar[int] = 1
    projects_coarsest_twice: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int = 64,
        num_layers: int | None = None,
        *,
        fusion: Fusion = "weave",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(in_channels, Sequence) or len(in_channels) < 2:
            raise ValueError(f"in_channels must list the channels of two or more levels, not {in_channels!r}")
        num_layers = self.default_layers if num_layers is None else num_layers
        require_positive(in_channels=min(in_channels), out_channels=out_channels, num_layers=num_layers)
        self.in_channels, self.out_channels = tuple(in_channels), out_channels
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        conv: Callable[[int], nn.Module] = partial(Projection.between, outputs=out_channels, **factory)
        node = partial(FusionNode, out_channels, fusion, **factory, **options)
        self.projections = nn.ModuleList(conv(channels) for channels in in_channels)
        self.second_projection = conv(in_channels[-1]) if self.projects_coarsest_twice else None
        gaps = len(in_channels) - 1
        self.layers = nn.ModuleList(
            _Layer([node(resize="up") for _ in range(gaps)], self._bottom_up(gaps, node, factory))
            for _ in range(num_layers)
        )

    def _bottom_up(self, count: int, node: Callable[..., FusionNode], factory: dict[str, Any]) -> list[nn.Module]:
        raise NotImplementedError

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        self._validate(features)
        inputs = [channels_last(x) for x in features]
        levels = [project(x) for project, x in zip(self.projections, inputs, strict=True)]
        coarsest = levels[-1] if self.second_projection is None else self.second_projection(inputs[-1])
        for layer in self.layers:
            levels = layer(levels, coarsest)
            coarsest = levels[-1]
        return [in_format_of(features[0], x) for x in levels]

    def _validate(self, features: Sequence[Tensor]) -> None:
        if not isinstance(features, list | tuple):
            raise TypeError(f"expected a list of feature maps, finest first, not {type(features).__name__}")
        if len(features) != len(self.in_channels):
            raise ValueError(
                f"expected {len(self.in_channels)} levels, with channels {self.in_channels}, not {len(features)}"
            )
        named = {f"level {level}": x for level, x in enumerate(features)}
        for (name, x), channels in zip(named.items(), self.in_channels, strict=True):
            require_map(name, x, channels)
        require_compatible(**named)
        for finer, coarser in pairwise(x.shape for x in features):
            if finer[0] != coarser[0] or finer[2] < coarser[2] or finer[3] < coarser[3]:
                shapes = [list(x.shape) for x in features]
                raise ValueError(f"levels must share a batch size and run finest first, but their shapes are {shapes}")


class WeaveBiFPN(Neck):
    """The paper's neck: three layers, by default, of a top-down and a bottom-up pass. Arguments: see `Neck`.

    >>> neck = WeaveBiFPN([16, 32, 48], out_channels=64)
    >>> levels = neck([torch.randn(1, 16, 13, 21), torch.randn(1, 32, 7, 11), torch.randn(1, 48, 4, 6)])
    >>> [tuple(level.shape) for level in levels]
    [(1, 64, 13, 21), (1, 64, 7, 11), (1, 64, 4, 6)]
    """

    default_layers = 3
    projects_coarsest_twice = True

    def _bottom_up(self, count: int, node: Callable[..., FusionNode], factory: dict[str, Any]) -> list[nn.Module]:
        return [node(resize="down") for _ in range(count)]


class WeaveFPN(Neck):
    """One top-down pass, by default. Arguments: see `Neck`."""

    def _bottom_up(self, count: int, node: Callable[..., FusionNode], factory: dict[str, Any]) -> list[nn.Module]:
        return []


class WeavePANet(Neck):
    """One top-down pass, by default, and a bottom-up pass through 3x3 convs of stride 2. Arguments: see `Neck`."""

    def _bottom_up(self, count: int, node: Callable[..., FusionNode], factory: dict[str, Any]) -> list[nn.Module]:
        return [_StridedNode(self.out_channels, node, factory) for _ in range(count)]


NECKS: dict[str, type[Neck]] = {"bifpn": WeaveBiFPN, "fpn": WeaveFPN, "panet": WeavePANet}
