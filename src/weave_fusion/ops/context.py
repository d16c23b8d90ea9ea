"""DCNv3 and CBAM as operators: whole layers on a CPU, and DCNv3's sampling on a GPU. Maps are `[B, H, W, C]`."""

from typing import Any

import torch
from torch import Tensor

from weave_fusion.ops.operators import Operator, like
from weave_kernels.interface import (
    GATE_SIZE,
    GROUP_WIDTH,
    MOST_SAMPLED_PIXELS,
    POINTS,
    AttendInputs,
    AttentionWeights,
    DeformableWeights,
    DeformInputs,
    SampleInputs,
)
from weave_kernels.tables import conforming, misfit

__all__ = [
    "GATE_SIZE", "GROUP_WIDTH", "POINTS", "AttendInputs", "AttentionWeights", "DeformInputs", "DeformableWeights",
    "SampleInputs", "attend", "deform", "sample", "why_unfit",
]  # fmt: skip


def why_unfit(inputs: AttendInputs | DeformInputs) -> str | None:
    """What keeps these inputs from the kernels."""
    (_, height, width, _), sizes = inputs.x.shape, inputs.sizes
    if sizes.channels % GROUP_WIDTH or getattr(sizes, "out_channels", 0) % GROUP_WIDTH:
        return f"its channels are not a multiple of {GROUP_WIDTH}"
    if (height + 5) * (width + 2) > MOST_SAMPLED_PIXELS:
        return f"the map has over {MOST_SAMPLED_PIXELS:,} pixels"
    return misfit(inputs.weights, sizes)


def _check_layer(inputs: Any) -> Any:
    if problem := why_unfit(inputs):
        raise ValueError(problem)
    return inputs._replace(
        x=inputs.x.contiguous(), weights=type(inputs.weights)(*map(Tensor.contiguous, inputs.weights))
    )


deform = Operator(
    "deform",
    DeformInputs,
    {"cpu": "weave_kernels.cpu.deformable"},
    _check_layer,
    lambda inputs: (inputs.x.new_empty((*inputs.x.shape[:3], inputs.sizes.out_channels), dtype=torch.float32),),
    differentiable=("x", "weights"),
)
sample = Operator(
    "sample",
    SampleInputs,
    {"triton": "weave_kernels.triton.sampling"},
    lambda inputs: conforming(inputs, inputs.values.shape[:4]),
    lambda inputs: (like(inputs.values),),
    differentiable=SampleInputs._fields,
)
attend = Operator(
    "attend", AttendInputs, {"cpu": "weave_kernels.cpu.attention"}, _check_layer, lambda inputs: (like(inputs.x),)
)
