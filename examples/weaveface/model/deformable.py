"""DCNv3 (Wang et al., CVPR 2023)."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from weave_kernels.layers import is_plain, is_plain_conv, is_plain_linear
from weaveface.kernels import GROUP_WIDTH, POINTS, DeformableWeights
from weaveface.kernels.operators import deform, kernels_for, sample


def deformable_sample(values: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """Per pixel and group, the weighted sum of nine bilinear samples of `values`, with zeros outside the map.

    Point p lies at (x, y) = (p // 3 - 1, p % 3 - 1) from the pixel, plus its offset.

    Args:
        values: `[B, H, W, groups, C]`.
        offsets: `[B, H, W, groups, 9, 2]`, as (dx, dy) in pixels.
        weights: `[B, H, W, groups, 9]`.
    """
    _, height, width, groups, _ = values.shape
    dtype = torch.promote_types(values.dtype, torch.float32)  # Half precision cannot tell neighbouring pixels apart.
    maps = rearrange(values, "b h w g c -> (b g) h w c").to(dtype).contiguous().permute(0, 3, 1, 2)
    dx, dy = rearrange(offsets, "b h w g p xy -> xy (b g) p h w").to(dtype).contiguous()
    masks = rearrange(weights, "b h w g p -> (b g) 1 p h w").to(dtype).contiguous()

    point = torch.arange(POINTS, device=values.device).view(-1, 1, 1)
    x = dx + (point // 3 + torch.arange(width, device=values.device) - 0.5)
    y = dy + (point % 3 + torch.arange(height, device=values.device)[:, None] - 0.5)
    grids = torch.stack([x * (2 / width) - 1, y * (2 / height) - 1], dim=-1)

    # Three points at a time: all nine overflow a CPU's cache, and one at a time takes too many calls.
    total = maps.new_zeros(())
    for grid, mask in zip(grids.split(3, dim=1), masks.split(3, dim=2), strict=True):
        samples = F.grid_sample(maps, grid.flatten(1, 2), align_corners=False)
        total = total + (samples.unflatten(2, (3, height)) * mask).sum(2)
    return rearrange(total, "(b g) c h w -> b h w g c", g=groups).to(values.dtype)


class DCNv3(nn.Module):
    """A deformable 3x3 convolution on `[B, H, W, C]`, then a projection if the width changes."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.groups = channels // GROUP_WIDTH
        self.input_proj = nn.Linear(channels, channels)
        self.query_conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.query_norm = nn.LayerNorm(channels, eps=1e-6)
        self.offset = nn.Linear(channels, self.groups * POINTS * 2)
        self.mask = nn.Linear(channels, self.groups * POINTS)
        self.output_proj = nn.Linear(channels, channels)
        self.narrow = nn.Linear(channels, out_channels, bias=False) if channels != out_channels else nn.Identity()
        for projection in (self.input_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)
        for parameter in (*self.offset.parameters(), *self.mask.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        kernels = kernels_for(x)
        if kernels == "cpu" and (weights := self._plain_weights()):
            return deform(x, weights, self.query_norm.eps)
        query = F.gelu(self.query_norm(self.query_conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)))
        values = self.input_proj(x).unflatten(-1, (self.groups, GROUP_WIDTH))
        offsets = self.offset(query).unflatten(-1, (self.groups, POINTS, 2))
        logits = self.mask(query).unflatten(-1, (self.groups, POINTS))
        sampled = (
            sample(values, offsets, logits)
            if kernels == "triton"
            else deformable_sample(values, offsets, logits.softmax(-1))
        )
        return self.narrow(self.output_proj(sampled.flatten(-2)))

    def _plain_weights(self) -> DeformableWeights | None:
        """None where only the layers will do."""
        first, offset, mask, last = linears = (self.input_proj, self.offset, self.mask, self.output_proj)
        conv, norm = self.query_conv, self.query_norm
        narrow: Any = self.narrow
        narrows = is_plain_linear(narrow, has_bias=False) and narrow.out_features % GROUP_WIDTH == 0
        if not (
            all(is_plain_linear(layer) for layer in linears)
            and is_plain_conv(conv, 3, has_bias=True, is_depthwise=True)
            and is_plain(norm, nn.LayerNorm)
            and norm.bias is not None
            and (narrows or is_plain(narrow, nn.Identity))
        ):
            return None
        output = (narrow.weight @ last.weight, narrow.weight @ last.bias) if narrows else (last.weight, last.bias)
        inner = [x for layer in (first, conv, norm, offset, mask) for x in (layer.weight, layer.bias)]
        return DeformableWeights._make([*inner, *output])
