"""Weave Mamba-2 Fusion: BiFPN's node on an identity path, with context from a scan of the woven maps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.fused import Fusable
from weave_fusion.modules.fused_weave2 import run_fused
from weave_fusion.modules.layout import Device, as_map, channels_last, in_format_of, neck_norm
from weave_fusion.modules.wmf import require_pair
from weave_fusion.ops import portable
from weave_fusion.ops.checks import require_positive
from weave_fusion.ops.scan import MAX_STATES
from weave_fusion.ops.tracing import is_exported, is_fixed
from weave_fusion.ops.two_way import two_way_scan

_FIRST_GAIN = 0.2  # of the convolution, whose random output would otherwise outweigh the identity path


def _halved(x: Tensor) -> Tensor:
    """The mean of each cell of 2x2 pixels, or of the fewer that an odd edge has."""
    if is_exported() and not all(is_fixed(size) and size > 1 for size in x.shape[2:]):
        return F.avg_pool2d(F.pad(x, (0, 1, 0, 1), "replicate"), 2)  # OpenVINO cannot pool a side of one pixel.
    return F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False)


class WMF2(Fusable):
    """Fuses two `[batch, channels, height, width]` maps into one, on an identity path.

    `x = x1 + x2 + context`, and the output is `x` plus BiFPN's separable convolution of it. For the context, both maps
    are averaged to half their size, woven, and read forwards and backwards by Mamba-2's scan.

    Args:
        head_width: the channels of a head, which share one decay. The fused kernels take multiples of 16.
        d_state: states per channel, at most 256. The fused kernels take multiples of 16.
        memory: for each head, the tokens over which its state at first falls to 1/e. A token is half of a 2x2 cell.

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
        if d_state > MAX_STATES:
            raise ValueError(f"d_state must be at most {MAX_STATES}, not {d_state}")
        if not isinstance(memory, Sequence) or not memory or not all(0 < tokens < math.inf for tokens in memory):
            raise ValueError(f"memory must list a positive number of tokens for each head, not {memory!r}")
        self.channels, self.head_width, self.d_state, self.memory = channels, head_width, d_state, tuple(memory)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        scanned = len(memory) * head_width
        self.in_proj = nn.Linear(channels, 2 * scanned + 2 * d_state + len(memory), bias=False, **factory)
        # A bare parameter: hosts that re-initialise every Linear leave the memory's length alone.
        self.in_bias = nn.Parameter(torch.empty(self.in_proj.out_features, **factory))
        self.norm = nn.LayerNorm(scanned, **factory)
        self.out_proj = nn.Linear(2 * scanned, channels, bias=False, **factory)
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False, **factory)
        self.pointwise = nn.Conv2d(channels, channels, 1, bias=False, **factory)
        self.bn = neck_norm(channels, **factory)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        steps = torch.tensor([1 / tokens for tokens in self.memory], device="cpu")
        self.in_bias.zero_()[-len(steps) :] = steps + (-(-steps).expm1()).log()  # The inverse of softplus.
        self.bn.weight.fill_(_FIRST_GAIN)

    def no_weight_decay(self) -> set[str]:
        """Decay would pull it towards a particular memory length rather than towards a simpler model."""
        return {"in_bias"}

    def extra_repr(self) -> str:
        return f"{self.channels}, head_width={self.head_width}, d_state={self.d_state}, memory={self.memory}"

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        require_pair(x1, x2, self.channels)
        return in_format_of(x1, self._run(x1, x2))

    def _fused(self, backend: str, x1: Tensor, x2: Tensor) -> Tensor | str:
        return run_fused(self, backend, x1, x2)

    def _layer_by_layer(self, x1: Tensor, x2: Tensor) -> Tensor:
        x1, x2 = channels_last(x1), channels_last(x2)
        context = self._context(_halved(x1), _halved(x2))
        x = x1 + x2 + F.interpolate(context, x1.shape[2:], mode="nearest")
        update = self.bn(self.pointwise(self.depthwise(F.silu(x))))
        return (x + update).to(update.dtype)

    def _context(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Channels-last, weaving two maps is joining their channels and reading each pixel as two tokens."""
        batch, cells, heads = x1.shape[0], x1.shape[2] * x1.shape[3], len(self.memory)
        scanned = heads * self.head_width
        tokens = torch.cat((x1, x2), 1).permute(0, 2, 3, 1).reshape(batch, 2 * cells, self.channels)
        projected = self.in_proj(tokens) + self.in_bias
        content, steps = projected.split([2 * scanned + 2 * self.d_state, heads], 2)
        u, gate, B, C = F.silu(content).split([scanned, scanned, self.d_state, self.d_state], 2)
        dt = portable.softplus(steps) if is_exported() else F.softplus(steps)
        y = self.norm(self._scan(u, dt, B, C).to(u.dtype)) * gate
        return as_map(self.out_proj(y.reshape(batch, cells, 2 * scanned)), x1)

    def _scan(self, u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
        return two_way_scan(u, dt, B, C)
