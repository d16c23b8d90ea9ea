"""Weave Mamba Fusion."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.fused import Fusable
from weave_fusion.modules.fused_node import run_fused
from weave_fusion.modules.layout import Device, channels_last, in_format_of
from weave_fusion.modules.ss2d import Init, PartialSS2D
from weave_fusion.ops.checks import require_compatible, require_map, require_same
from weave_fusion.ops.weave import deweave, weave


def require_pair(x1: Tensor, x2: Tensor, channels: int) -> None:
    require_map("x1", x1, channels)
    require_map("x2", x2, channels)
    require_same("shape", x1=x1, x2=x2)
    require_compatible(x1=x1, x2=x2)


class WMF(Fusable):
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
        return in_format_of(x1, self._run(x1, x2))

    def _fused(self, backend: str, x1: Tensor, x2: Tensor) -> Tensor | str:
        return run_fused(self, backend, x1, x2)

    def _layer_by_layer(self, x1: Tensor, x2: Tensor) -> Tensor:
        dtype = torch.promote_types(x1.dtype, x2.dtype)
        woven = weave(channels_last(x1.to(dtype)), x2.to(dtype))
        return F.gelu(self.mix(torch.cat(deweave(self.scan(woven)), 1)))
