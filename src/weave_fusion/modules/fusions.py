"""The fusions that the paper compares WMF with, and the choice of a fusion by name."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.layout import ChannelNorm, Device, as_map, in_format_of, neck_norm
from weave_fusion.modules.ss2d import PartialSS2D
from weave_fusion.modules.wmf import WMF, require_pair
from weave_fusion.modules.wmf2 import WMF2
from weave_fusion.ops.checks import require_choice, require_positive

Fusion = str | Callable[..., nn.Module]


class _Baseline(nn.Module):
    """Checks the two maps and keeps their memory format, as WMF does."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        require_positive(channels=channels)
        self.channels = channels

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        require_pair(x1, x2, self.channels)
        return in_format_of(x1, self.fuse(x1, x2))

    def fuse(self, x1: Tensor, x2: Tensor) -> Tensor:
        raise NotImplementedError


class SumFusion(_Baseline):
    """BiFPN's own fusion: sum, SiLU, separable conv, BatchNorm."""

    def __init__(self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(channels)
        self.depthwise = nn.Conv2d(
            channels, channels, 3, padding=1, groups=channels, bias=False, device=device, dtype=dtype
        )
        self.pointwise = nn.Conv2d(channels, channels, 1, device=device, dtype=dtype)
        self.bn = neck_norm(channels, device=device, dtype=dtype)

    def fuse(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.bn(self.pointwise(self.depthwise(F.silu(x1 + x2))))


class SumSS2DFusion(_Baseline):
    """Sum, LayerNorm, and SS2D on a part of the channels. Takes WMF's options."""

    def __init__(self, channels: int, **options: Any) -> None:
        super().__init__(channels)
        self.scan = PartialSS2D(channels, **options)

    def fuse(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.scan(x1 + x2)


class ConcatSS2DFusion(_Baseline):
    """WMF with the two maps side by side in the channels instead of woven. Takes WMF's options."""

    def __init__(
        self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None, **options: Any
    ) -> None:
        super().__init__(channels)
        self.scan = PartialSS2D(2 * channels, device=device, dtype=dtype, **options)
        self.mix = nn.Conv2d(2 * channels, channels, 1, device=device, dtype=dtype)

    def fuse(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.gelu(self.mix(self.scan(torch.cat((x1, x2), 1))))


class CrossAttentionFusion(_Baseline):
    """A transformer block in which every pixel of `x1` attends to all of `x2`. Its time is quadratic in the pixels."""

    def __init__(self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(channels)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.heads = math.gcd(channels, 4)

        def norm_and_conv(outputs: int) -> list[nn.Module]:
            return [ChannelNorm(channels, **factory), nn.Conv2d(channels, outputs, 1, **factory)]

        self.query = nn.Sequential(*norm_and_conv(channels))
        self.key_value = nn.Sequential(*norm_and_conv(2 * channels))
        self.out_proj = nn.Conv2d(channels, channels, 1, **factory)
        self.mlp = nn.Sequential(
            *norm_and_conv(2 * channels), nn.GELU(), nn.Conv2d(2 * channels, channels, 1, **factory)
        )

    def fuse(self, x1: Tensor, x2: Tensor) -> Tensor:
        query, key, value = (
            x.flatten(2).unflatten(1, (self.heads, self.channels // self.heads)).transpose(2, 3).contiguous()
            for x in (self.query(x1), *self.key_value(x2).chunk(2, 1))
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        x = x1 + self.out_proj(as_map(attended.transpose(1, 2).flatten(2), x1))
        return x + self.mlp(x)


FUSIONS: dict[str, Callable[..., nn.Module]] = {
    "weave": WMF,
    "weave2": WMF2,
    "sum": SumFusion,
    "sum_ss2d": SumSS2DFusion,
    "concat_ss2d": ConcatSS2DFusion,
    "cross_attention": CrossAttentionFusion,
}


def build_fusion(
    fusion: Fusion, channels: int, *, device: Device = None, dtype: torch.dtype | None = None, **options: Any
) -> nn.Module:
    """A new two-input module, from a name in `FUSIONS` or from a callable `fusion(channels, **options)`."""
    if isinstance(fusion, nn.Module):
        raise TypeError(f"each node needs its own fusion: pass the class {type(fusion).__name__}, not an instance")
    if callable(fusion):
        return fusion(channels, **options).to(device=device, dtype=dtype)
    require_choice("fusion", fusion, FUSIONS)
    return FUSIONS[fusion](channels, device=device, dtype=dtype, **options)
