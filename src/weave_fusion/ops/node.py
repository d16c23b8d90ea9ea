"""A whole WMF node as one PyTorch operator. The modules' layers are its definition; this is a faster way to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from weave_fusion.ops.operators import Operator
from weave_kernels.cpu.memory import recycled, release_memory
from weave_kernels.interface import (
    WEIGHT_SUM_EPSILON,
    Epsilons,
    GpuOptions,
    Moments,
    NodeInputs,
    NodeSizes,
    NodeWeights,
    kept_floats,
)
from weave_kernels.tables import conforming, misfit

__all__ = [
    "WEIGHT_SUM_EPSILON",
    "Epsilons",
    "GpuOptions",
    "Moments",
    "NodeInputs",
    "NodeSizes",
    "NodeWeights",
    "kept_floats",
    "misfit",
    "node",
    "release_memory",
]


def checked(inputs: Any, kept_floats: Callable[[Tensor, Any], int]) -> Any:
    """The inputs of either kind of node, as its kernels want them."""
    own, neighbour, sizes = inputs.own, inputs.neighbour, inputs.sizes
    if own.shape[:2] != neighbour.shape[:2] or not (sizes.weighted or own.shape == neighbour.shape):
        raise ValueError(f"maps of shapes {list(own.shape)} and {list(neighbour.shape)} do not fit together")
    if (inputs.kept or inputs.measures) and inputs.kept != (kept := kept_floats(own, sizes)):
        raise ValueError(f"the node keeps {kept} floats, not {inputs.kept}")
    return inputs._replace(
        own=own.contiguous(memory_format=torch.channels_last),
        neighbour=neighbour.contiguous(memory_format=torch.channels_last),
        weights=conforming(inputs.weights, sizes),
        running=conforming(inputs.running, sizes),
    )


def _empty_map(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(x.shape, dtype=dtype, device=x.device, memory_format=torch.channels_last)


def allocate_gradient(x: Tensor, _: Any) -> Tensor:
    return _empty_map(x, x.dtype)


def allocate_outputs(inputs: Any, normalised: int) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the moments of the channels that a BatchNorm normalises, and what the backward pass needs."""
    moments = inputs.own.new_empty((2, normalised if inputs.measures else 0), dtype=torch.float32)
    recycles = inputs.gpu.storage is None and moments.is_cpu and not isinstance(moments, FakeTensor) and inputs.kept
    return _empty_map(inputs.own, inputs.dtype), moments, (recycled if recycles else moments.new_empty)(inputs.kept)


node = Operator(
    "node",
    NodeInputs,
    {"cpu": "weave_kernels.cpu.node", "triton": "weave_kernels.triton.node"},
    lambda inputs: checked(inputs, lambda own, sizes: kept_floats(own, sizes, inputs.gpu.storage)),
    lambda inputs: allocate_outputs(inputs, normalised=3 * inputs.weights.skip.shape[1]),
    differentiable=("own", "neighbour", "weights"),
    allocate_gradient=allocate_gradient,
    saved=2,
)
