"""Adding a neck to a trained detector without changing what it computes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion.hosts.common import build_neck
from weave_fusion.ops.checks import require_positive
from weave_fusion.ops.portable import add_product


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
        return add_product(kept, self.weight.to(kept.dtype)[:, None, None], update.to(kept.dtype))


def gates_of(model: nn.Module) -> list[Gate]:
    gates = [module for module in model.modules() if isinstance(module, Gate)]
    if not gates:
        raise ValueError(
            f"This {type(model).__name__} has no gated neck. It was either never swapped, or swapped with "
            "mode='replace', which discards the host's neck."
        )
    return gates


class FittedNeck(nn.Module):
    """A neck whose levels come out at the widths that a head expects, whatever its own `width`."""

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: Sequence[int],
        neck: str = "bifpn",
        width: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if width is None:
            width = min(out_channels, default=0)
        else:
            require_positive(width=width)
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
        width: The channels inside the neck, which set its cost. The default is the narrowest level's.
        **options: Passed to the neck: `fusion`, `divisor`, `scans`, ...

    Example:
        >>> levels = [torch.randn(2, 16, 8, 8), torch.randn(2, 32, 4, 4)]
        >>> [torch.equal(before, after) for before, after in zip(levels, GatedNeck([16, 32])(levels))]
        [True, True]
    """

    def __init__(
        self,
        channels: Sequence[int],
        neck: str = "bifpn",
        num_layers: int = 1,
        width: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(channels, channels, neck, width, num_layers=num_layers, **options)
        self.gates = nn.ModuleList(Gate(width) for width in channels)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        updates = super().forward(levels)
        return [gate(level, update) for gate, level, update in zip(self.gates, levels, updates, strict=True)]
