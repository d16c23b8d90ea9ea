"""One node of a neck: resize the neighbour, weight both inputs, fuse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.fused import run_fused
from weave_fusion.modules.fusions import Fusion, SumFusion, build_fusion
from weave_fusion.modules.layout import Device, in_format_of
from weave_fusion.modules.resize import halves, is_finer, resized
from weave_fusion.modules.wmf import WMF
from weave_fusion.ops.checks import require_choice, require_compatible, require_map
from weave_kernels.interface import WEIGHT_SUM_EPSILON
from weave_kernels.layers import is_plain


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
        if own.shape[0] != neighbour.shape[0]:
            raise ValueError(
                f"expected one batch size, but own is {list(own.shape)} and neighbour {list(neighbour.shape)}"
            )
        require_compatible(own=own, neighbour=neighbour)
        _, _, height, width = own.shape
        shrinks = self.resize == "down" if self.resize else is_finer(neighbour, height, width)
        pools = bool(shrinks and halves(neighbour, height, width))
        if is_plain(fusion := self.fusion, WMF) and (pools or not shrinks or neighbour.shape == own.shape):
            fused = run_fused(fusion, own, neighbour, self.input_weights, pools)
            if fused is not None:
                return in_format_of(own, fused)
        positive = F.relu(self.input_weights)
        weights = positive / (positive.sum() + WEIGHT_SUM_EPSILON)
        x1, x2 = weights[0] * own, weights[1] * resized(neighbour, height, width, self.resize)
        if isinstance(fusion, SumFusion):  # Its SiLU follows the sum.
            return fusion(x1, x2)
        return fusion(F.silu(x1), F.silu(x2))
