"""What the hosts share: building a neck by name, and placing new layers beside the host's."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn

from weave_fusion.modules.necks import NECKS
from weave_fusion.ops.checks import require_choice

M = TypeVar("M", bound=nn.Module)


def build_neck(neck: str, in_channels: Sequence[int], out_channels: int, **options: Any) -> nn.Module:
    require_choice("neck", neck, tuple(NECKS))
    return NECKS[neck](in_channels, out_channels, **options)


def placed_like(new: M, host: nn.Module) -> M:
    """`new`, on the device and in the dtype and training mode of `host`."""
    weight = next(host.parameters())
    return new.to(weight.device, weight.dtype).train(host.training)
