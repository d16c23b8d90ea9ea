"""Adding a neck to a trained detector without changing what it computes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion.hosts.common import build_neck


class Gate(nn.Module):
    """`kept + weight * update`, with one weight per channel that starts at zero."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def no_weight_decay(self) -> set[str]:
        return {"weight"}

    def forward(self, kept: Tensor, update: Tensor) -> Tensor:
        # Under autocast the float32 weight would otherwise promote the host's maps.
        return kept + self.weight.to(kept.dtype)[:, None, None] * update.to(kept.dtype)


class FittedNeck(nn.Module):
    """A neck whose levels come out at the widths that a head expects. Inside, it is as wide as the narrowest."""

    def __init__(
        self, in_channels: Sequence[int], out_channels: Sequence[int], neck: str = "bifpn", **options: Any
    ) -> None:
        super().__init__()
        width = min(out_channels, default=0)
        self.neck = build_neck(neck, in_channels, width, **options)
        self.widen = nn.ModuleList(nn.Identity() if out == width else nn.Conv2d(width, out, 1) for out in out_channels)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [widen(level) for widen, level in zip(self.widen, self.neck(levels), strict=True)]


class GatedNeck(FittedNeck):
    """A WMF neck that starts out as the identity, to put behind a trained one: `level + gate * neck(levels)`.

    Args:
        channels: The width of each level, finest first. The outputs have the shapes of the inputs.
        neck: "bifpn", "fpn" or "panet".
        num_layers: How often the neck's layer is repeated.
        **options: Passed to the neck: `fusion`, `divisor`, `scans`, ...

    Example:
        >>> levels = [torch.randn(2, 16, 8, 8), torch.randn(2, 32, 4, 4)]
        >>> [torch.equal(before, after) for before, after in zip(levels, GatedNeck([16, 32])(levels))]
        [True, True]
    """

    def __init__(self, channels: Sequence[int], neck: str = "bifpn", num_layers: int = 1, **options: Any) -> None:
        super().__init__(channels, channels, neck, num_layers=num_layers, **options)
        self.gates = nn.ModuleList(Gate(width) for width in channels)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        updates = super().forward(levels)
        return [gate(level, update) for gate, level, update in zip(self.gates, levels, updates, strict=True)]
