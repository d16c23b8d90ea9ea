"""One node of a neck: resize the neighbour, weight both inputs, fuse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.fusions import Fusion, SumFusion, build_fusion
from weave_fusion.modules.layout import Device
from weave_fusion.ops.checks import require_choice, require_map


def upsample(x: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(x, (height, width), mode="bilinear", align_corners=False)


def downsample(x: Tensor, height: int, width: int) -> Tensor:
    """A 3x3 max pool of stride 2 over zero padding, where the size halves, rounded up or down; else an adaptive one."""
    rows, columns = 2 * height + 1 - x.shape[2], 2 * width + 1 - x.shape[3]
    if not (0 <= rows <= 2 and 0 <= columns <= 2):
        return F.adaptive_max_pool2d(x, (height, width))
    padded = F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    return F.max_pool2d(padded, 3, 2)


class FusionNode(nn.Module):
    """Fuses a pyramid level with a neighbour of any size: `fusion(SiLU(w1 own), SiLU(w2 resized neighbour))`.

    Args:
        fusion: a name in `FUSIONS`, or a callable from a channel count and `options` to a two-input module.
        resize: "up" for a coarser neighbour, "down" for a finer one. Left out, each call's sizes decide.
    """

    def __init__(
        self,
        channels: int,
        fusion: Fusion = "weave",
        *,
        resize: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        require_choice("resize", resize, (None, "up", "down"))
        self.channels, self.resize = channels, resize
        self.fusion = build_fusion(fusion, channels, device=device, dtype=dtype, **options)
        self.input_weights = nn.Parameter(torch.ones(2, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.input_weights)

    def no_weight_decay(self) -> set[str]:
        """Only their ratio matters, so decay would do nothing but push them towards the ReLU's dead side."""
        return {"input_weights"}

    def forward(self, own: Tensor, neighbour: Tensor) -> Tensor:
        require_map("own", own, self.channels)
        require_map("neighbour", neighbour, self.channels)
        _, _, height, width = own.shape
        is_finer = self.resize == "down" if self.resize else neighbour.shape[2] > height or neighbour.shape[3] > width
        resized = (downsample if is_finer else upsample)(neighbour, height, width)
        positive = F.relu(self.input_weights)
        weights = positive / (positive.sum() + 1e-4)
        x1, x2 = weights[0] * own, weights[1] * resized
        if isinstance(self.fusion, SumFusion):  # Its SiLU follows the sum.
            return self.fusion(x1, x2)
        return self.fusion(F.silu(x1), F.silu(x2))
