"""A whole WMF2 node as one PyTorch operator."""

from torch import Tensor

from weave_fusion.ops.node import allocate_gradient, allocate_outputs, checked
from weave_fusion.ops.operators import Operator
from weave_kernels.interface import (
    WIDEST_VECTOR,
    Weave2Inputs,
    Weave2Moments,
    Weave2Sizes,
    Weave2Weights,
    weave2_kept_floats,
)

__all__ = [
    "WIDEST_VECTOR",
    "Weave2Inputs",
    "Weave2Moments",
    "Weave2Sizes",
    "Weave2Weights",
    "weave2",
    "weave2_kept_floats",
]


def _check(inputs: Weave2Inputs) -> Weave2Inputs:
    sizes = inputs.sizes
    if sizes.head_width % WIDEST_VECTOR or sizes.states % WIDEST_VECTOR or min(sizes[:4]) < 1:
        raise ValueError(f"the kernels take heads and states in multiples of {WIDEST_VECTOR}, not {sizes}")
    return checked(inputs, lambda own, sizes: weave2_kept_floats(own, sizes, inputs.gpu.storage))


def _allocate(inputs: Weave2Inputs) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_outputs(inputs, normalised=inputs.own.shape[1])


weave2 = Operator(
    "weave2",
    Weave2Inputs,
    {"cpu": "weave_kernels.cpu.weave2", "triton": "weave_kernels.triton.weave2"},
    _check,
    _allocate,
    differentiable=("own", "neighbour", "weights"),
    allocate_gradient=allocate_gradient,
    saved=2,
)
