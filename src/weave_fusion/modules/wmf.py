"""Weave Mamba Fusion."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.layout import ChannelNorm, Device, channels_last, in_format_of
from weave_fusion.modules.ss2d import SS2D, Init
from weave_fusion.ops.checks import is_autocasting, require_map, require_positive, require_same
from weave_fusion.ops.weave import deweave, weave


def require_pair(x1: Tensor, x2: Tensor, channels: int) -> None:
    require_map("x1", x1, channels)
    require_map("x2", x2, channels)
    for attribute in ("shape", "device") if is_autocasting(x1) else ("shape", "device", "dtype"):
        require_same(attribute, x1=x1, x2=x2)


class PartialSS2D(nn.Module):
    """LayerNorm over all channels, then SS2D on the first `channels / divisor` of them. The rest pass as they are."""

    def __init__(
        self,
        channels: int,
        divisor: int = 2,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        require_positive(channels=channels, divisor=divisor)
        if channels % divisor:
            raise ValueError(f"the divisor {divisor} does not divide the {channels} channels")
        self.norm = ChannelNorm(channels, device=device, dtype=dtype)
        self.ss2d = SS2D(channels // divisor, device=device, dtype=dtype, **options)

    def forward(self, x: Tensor) -> Tensor:
        scanned, passed = self.norm(x).split([self.ss2d.channels, x.shape[1] - self.ss2d.channels], 1)
        return torch.cat((self.ss2d(scanned), passed), 1)


class WMF(nn.Module):
    """Fuses two `[batch, channels, height, width]` maps into one, by scanning across their interleaved columns.

    Args:
        divisor: only `channels / divisor` channels are scanned.
        scans, d_state, init: as for `SS2D`.

    >>> wmf = WMF(64)
    >>> wmf(torch.randn(2, 64, 7, 9), torch.randn(2, 64, 7, 9)).shape
    torch.Size([2, 64, 7, 9])
    """

    def __init__(
        self,
        channels: int,
        divisor: int = 2,
        scans: int = 2,
        d_state: int = 16,
        init: Init = "paper",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.scan = PartialSS2D(channels, divisor, scans=scans, d_state=d_state, init=init, device=device, dtype=dtype)
        self.mix = nn.Conv2d(2 * channels, channels, 1, device=device, dtype=dtype)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        require_pair(x1, x2, self.channels)
        dtype = torch.promote_types(x1.dtype, x2.dtype)
        woven = weave(channels_last(x1.to(dtype)), x2.to(dtype))
        return in_format_of(x1, F.gelu(self.mix(torch.cat(deweave(self.scan(woven)), 1))))
