"""DCNv3 (Wang et al., CVPR 2023)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.fused import Fusable, Plain, Wiring, blank, output_dtype, plain_conv
from weave_fusion.modules.layout import Device
from weave_fusion.ops.context import (
    GROUP_WIDTH,
    POINTS,
    DeformableWeights,
    DeformInputs,
    SampleInputs,
    deform,
    sample,
    why_unfit,
)

_LINEAR, _NARROWING, _IDENTITY = Plain(nn.Linear), Plain(nn.Linear, bias=None), Plain(nn.Identity)
_WIRING = Wiring(
    {
        **dict.fromkeys(("input_proj", "offset", "mask", "output_proj"), _LINEAR),
        "query_conv": plain_conv(3),
        "query_norm": Plain(nn.LayerNorm),
    },
    input_proj="input_proj.weight",
    input_bias="input_proj.bias",
    conv="query_conv.weight",
    conv_bias="query_conv.bias",
    norm_gain="query_norm.weight",
    norm_shift="query_norm.bias",
    offset="offset.weight",
    offset_bias="offset.bias",
    mask="mask.weight",
    mask_bias="mask.bias",
    output_proj="output_proj.weight",
    output_bias="output_proj.bias",
)


def deformable_sample(values: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """Per pixel and group, the weighted sum of nine bilinear samples of `values`, with zeros outside the map.

    Point p lies at (x, y) = (p // 3 - 1, p % 3 - 1) from the pixel, plus its offset.

    Args:
        values: `[B, H, W, groups, C]`.
        offsets: `[B, H, W, groups, 9, 2]`, as (dx, dy) in pixels.
        weights: `[B, H, W, groups, 9]`.
    """
    batch, height, width, groups, channels = values.shape
    dtype = torch.promote_types(values.dtype, torch.float32)  # Half precision cannot tell neighbouring pixels apart.
    # Not einops, whose sizes a trace would take for constants.
    maps = values.permute(0, 3, 1, 2, 4).flatten(0, 1).to(dtype).contiguous().permute(0, 3, 1, 2)
    dx, dy = offsets.permute(5, 0, 3, 4, 1, 2).flatten(1, 2).to(dtype).contiguous()
    masks = weights.permute(0, 3, 4, 1, 2).flatten(0, 1).unsqueeze(1).to(dtype).contiguous()

    point = torch.arange(POINTS, device=values.device).view(-1, 1, 1)
    x = dx + ((point // 3 + torch.arange(width, device=values.device)).to(dtype) - 0.5)
    y = dy + ((point % 3 + torch.arange(height, device=values.device)[:, None]).to(dtype) - 0.5)
    grids = torch.stack([2 * x / width - 1, 2 * y / height - 1], dim=-1)

    # Three points at a time: all nine overflow a CPU's cache, and one at a time takes too many calls.
    total = maps.new_zeros(())
    for grid, mask in zip(grids.split(3, dim=1), masks.split(3, dim=2), strict=True):
        samples = F.grid_sample(maps, grid.flatten(1, 2), align_corners=False)
        total = total + (samples.view(-1, channels, 3, height, width) * mask).sum(2)
    return total.reshape(batch, groups, channels, height, width).permute(0, 3, 4, 1, 2).to(values.dtype)


def _define_sample(inputs: SampleInputs) -> tuple[Tensor]:
    return (deformable_sample(inputs.values, inputs.offsets, inputs.logits.softmax(-1)),)


class DCNv3(Fusable):
    """A deformable 3x3 convolution on `[batch, height, width, channels]`, then a projection if the width changes.

    `channels` is a multiple of 16, the width of a group.

    >>> DCNv3(32, 16)(torch.randn(2, 5, 7, 32)).shape
    torch.Size([2, 5, 7, 16])
    """

    points = POINTS

    def __init__(
        self, channels: int, out_channels: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if channels < 1 or channels % GROUP_WIDTH:
            raise ValueError(f"channels must be a multiple of {GROUP_WIDTH}, not {channels}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.groups = channels // GROUP_WIDTH
        self.input_proj = nn.Linear(channels, channels, **factory)
        self.query_conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, **factory)
        self.query_norm = nn.LayerNorm(channels, eps=1e-6, **factory)
        self.offset = nn.Linear(channels, self.groups * POINTS * 2, **factory)
        self.mask = nn.Linear(channels, self.groups * POINTS, **factory)
        self.output_proj = nn.Linear(channels, channels, **factory)
        narrows = channels != out_channels
        self.narrow = nn.Linear(channels, out_channels, bias=False, **factory) if narrows else nn.Identity()
        for projection in (self.input_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)
        for parameter in (*self.offset.parameters(), *self.mask.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)

    def _layer_by_layer(self, x: Tensor) -> Tensor:
        return self._project_back(_define_sample(self._sample_inputs(x))[0])

    def _sample_inputs(self, x: Tensor) -> SampleInputs:
        query = F.gelu(self.query_norm(self.query_conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)))
        groups = (*x.shape[:3], self.groups)  # Not `unflatten`, after which ONNX takes the sizes for constants.
        return SampleInputs(
            self.input_proj(x).reshape(*groups, GROUP_WIDTH),
            self.offset(query).reshape(*groups, POINTS, 2),
            self.mask(query).reshape(*groups, POINTS),
        )

    def _project_back(self, sampled: Tensor) -> Tensor:
        return self.narrow(self.output_proj(sampled.flatten(3)))

    def _fused(self, backend: str, x: Tensor) -> Tensor | str:
        if backend == "triton":  # Only the sampling has a kernel there.
            sampled = self._sample_inputs(x)
            return self._project_back(sample(sampled).to(sampled.values.dtype))
        narrow: Any = self.narrow
        narrows = type(narrow) is not nn.Identity
        if problem := (_NARROWING if narrows else _IDENTITY).why_not(narrow):
            return f"narrow {problem}"
        if isinstance(found := _WIRING.read(self), str):
            return found
        dtype = output_dtype(x, found["input_proj"])
        for name in ("output_proj", "output_bias") if narrows else ():
            found[name] = narrow.weight @ found[name]
        inputs = DeformInputs(x, DeformableWeights(**found), self.query_norm.eps)
        return why_unfit(inputs) or deform(inputs).to(dtype)


def _define_deform(inputs: DeformInputs) -> tuple[Tensor]:
    layer = blank(DCNv3, inputs.sizes.channels, inputs.sizes.channels)
    layer.query_norm.eps = inputs.epsilon
    return (_WIRING.run(layer, inputs.weights._asdict(), inputs.x),)


sample.definitions["portable"] = _define_sample
deform.definitions["portable"] = _define_deform
