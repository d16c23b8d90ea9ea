"""Weave Mamba-2 Fusion: BiFPN's node, with a scan of the woven maps beside it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.layout import Device, channels_last, in_format_of, neck_norm
from weave_fusion.modules.wmf import require_pair
from weave_fusion.ops.checks import require_positive
from weave_fusion.ops.two_way import two_way_scan


class WMF2(nn.Module):
    """Fuses two `[batch, channels, height, width]` maps into one, on an identity path.

    >>> WMF2(64)(torch.randn(2, 64, 7, 9), torch.randn(2, 64, 7, 9)).shape
    torch.Size([2, 64, 7, 9])
    """

    def __init__(
        self,
        channels: int,
        head_width: int = 16,
        d_state: int = 16,
        memory: Sequence[float] = (2, 50),
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(channels=channels, head_width=head_width, d_state=d_state)
        self.channels, self.head_width, self.d_state, self.memory = channels, head_width, d_state, tuple(memory)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        heads = len(memory)
        scanned = heads * head_width
        self.in_proj = nn.Linear(channels, 2 * scanned + 2 * d_state + heads, **factory)
        self.dt_bias = nn.Parameter(torch.empty(heads, **factory))
        self.out_proj = nn.Linear(2 * scanned, channels, bias=False, **factory)
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False, **factory)
        self.pointwise = nn.Conv2d(channels, channels, 1, bias=False, **factory)
        self.bn = neck_norm(channels, **factory)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.dt_bias.copy_(torch.tensor([math.log(math.expm1(1 / tokens)) for tokens in self.memory]))

    def no_weight_decay(self) -> set[str]:
        return {"dt_bias"}

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        require_pair(x1, x2, self.channels)
        return in_format_of(x1, self.fuse(channels_last(x1), channels_last(x2)))

    def fuse(self, x1: Tensor, x2: Tensor) -> Tensor:
        x = x1 + x2 + self.context(x1, x2)
        return x + self.bn(self.pointwise(self.depthwise(F.silu(x))))

    def context(self, x1: Tensor, x2: Tensor) -> Tensor:
        (batch, _, height, width), heads = x1.shape, len(self.memory)
        scanned = heads * self.head_width
        tokens = torch.stack((x1.permute(0, 2, 3, 1), x2.permute(0, 2, 3, 1)), 3).flatten(1, 3)
        projected, delta = self.in_proj(tokens).split([2 * scanned + 2 * self.d_state, heads], 2)
        u, gate, B, C = F.silu(projected).split([scanned, scanned, self.d_state, self.d_state], 2)
        y = (
            F.rms_norm(two_way_scan(u, F.softplus(delta + self.dt_bias), B, C), [scanned], eps=1e-5).to(gate.dtype)
            * gate
        )
        return self.out_proj(y.reshape(batch, height, width, 2 * scanned)).permute(0, 3, 1, 2)
