"""One node of a neck: resize the neighbour, weight both inputs, fuse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules import fused_node, fused_weave2
from weave_fusion.modules.fused import Fusable, Plain, blank
from weave_fusion.modules.fusions import Fusion, SumFusion, build_fusion
from weave_fusion.modules.layout import Device, in_format_of
from weave_fusion.modules.resize import halves, is_finer, resized
from weave_fusion.modules.wmf import WMF
from weave_fusion.modules.wmf2 import WMF2
from weave_fusion.ops.checks import require_choice, require_compatible, require_map
from weave_fusion.ops.node import WEIGHT_SUM_EPSILON, NodeInputs, node
from weave_fusion.ops.weave2 import Weave2Inputs, weave2

_PLAIN_WMF, _PLAIN_WMF2 = Plain(WMF, fast_path=True), Plain(WMF2, fast_path=True)


def _weighted(own: Tensor, neighbour: Tensor, learned: Tensor, direction: str | None) -> tuple[Tensor, Tensor]:
    positive = F.relu(learned)
    weights = positive / (positive.sum() + WEIGHT_SUM_EPSILON)
    return weights[0] * own, weights[1] * resized(neighbour, own.shape[2], own.shape[3], direction)


class FusionNode(Fusable):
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
        return self._run(own, neighbour)

    def _layer_by_layer(self, own: Tensor, neighbour: Tensor) -> Tensor:
        x1, x2 = _weighted(own, neighbour, self.input_weights, self.resize)
        if isinstance(self.fusion, SumFusion | WMF2):  # Its SiLU follows the sum.
            return self.fusion(x1, x2)
        return self.fusion(F.silu(x1), F.silu(x2))

    def _fused(self, backend: str, own: Tensor, neighbour: Tensor) -> Tensor | str:
        (_, _, height, width), fusion = own.shape, self.fusion
        plain, kind = (_PLAIN_WMF2, fused_weave2) if isinstance(fusion, WMF2) else (_PLAIN_WMF, fused_node)
        if problem := plain.why_not(fusion):
            return f"fusion {problem}"
        shrinks = self.resize == "down" if self.resize else is_finer(neighbour, height, width)
        pools = bool(shrinks and halves(neighbour, height, width))
        if shrinks and not pools and neighbour.shape != own.shape:
            return "the neighbour needs an adaptive pool"
        found = kind.run_fused(fusion, backend, own, neighbour, self.input_weights, pools)
        return found if isinstance(found, str) else in_format_of(own, found)


def _define_node(inputs: NodeInputs) -> tuple[Tensor, ...]:
    sizes, x1, x2 = inputs.sizes, inputs.own, inputs.neighbour
    if sizes.weighted:
        x1, x2 = map(F.silu, _weighted(x1, x2, inputs.weights.input_weights, "down" if inputs.pools else "up"))
    wmf = blank(WMF, sizes.channels, sizes.channels // sizes.scanned, sizes.scans, sizes.states)
    return fused_node.run_layers(wmf, inputs, x1, x2)


def _define_weave2(inputs: Weave2Inputs) -> tuple[Tensor, ...]:
    sizes, x1, x2 = inputs.sizes, inputs.own, inputs.neighbour
    if sizes.weighted:
        x1, x2 = _weighted(x1, x2, inputs.weights.input_weights, "down" if inputs.pools else "up")
    wmf = blank(WMF2, sizes.channels, sizes.head_width, sizes.states, [1] * sizes.heads)
    return fused_weave2.run_layers(wmf, inputs, x1, x2)


node.definitions["portable"], weave2.definitions["portable"] = _define_node, _define_weave2
