"""A WMF2, alone or with its node's resizing and weighting, as the operator `weave2`."""

from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion.modules.fused import Plain, Wiring, output_dtype, plain_conv
from weave_fusion.modules.fused_node import (
    _EITHER_NORM,
    _MOST_PIXELS_ON_A_GPU,
    _ON_THE_CPU,
    _gpu_options,
    _group_of,
    _NeedsItsKernels,
    kept_for_backward,
    track,
)
from weave_fusion.ops import backends
from weave_fusion.ops.node import misfit
from weave_fusion.ops.weave2 import (
    WIDEST_VECTOR,
    Weave2Inputs,
    Weave2Moments,
    Weave2Sizes,
    Weave2Weights,
    weave2,
    weave2_kept_floats,
)

_WIRING = Wiring(
    {
        "in_proj": Plain(nn.Linear, bias=None),
        "norm": Plain(nn.LayerNorm),
        "out_proj": Plain(nn.Linear, bias=None),
        "depthwise": plain_conv(3, bias=None),
        "pointwise": plain_conv(1, bias=None),
        "bn": _EITHER_NORM,
    },
    in_proj="in_proj.weight",
    in_bias="in_bias",
    norm_gain="norm.weight",
    norm_shift="norm.bias",
    out_proj="out_proj.weight",
    depthwise="depthwise.weight",
    pointwise="pointwise.weight",
    bn_gain="bn.weight",
    bn_shift="bn.bias",
    mean="bn.running_mean",
    variance="bn.running_var",
)


def run_fused(
    wmf: Any, backend: str, own: Tensor, neighbour: Tensor, input_weights: Tensor | None = None, pools: bool = False
) -> Tensor | str:
    """The channels-last output, or why only the layers will do. With `input_weights`, a whole node's output."""
    if backend == "triton" and (
        max(own.numel(), neighbour.numel()) > _MOST_PIXELS_ON_A_GPU * own.shape[1] or torch.version.hip
    ):
        return f"the GPU's kernels take up to {_MOST_PIXELS_ON_A_GPU:,} pixels, on NVIDIA's cards"
    if wmf.head_width % WIDEST_VECTOR or wmf.d_state % WIDEST_VECTOR:
        return f"the kernels take a head_width and a d_state that are multiples of {WIDEST_VECTOR}"
    if isinstance(found := _WIRING.read(wmf), str):
        return found
    running = Weave2Moments(found.pop("mean"), found.pop("variance"))
    weights = Weave2Weights(own.new_empty(0) if input_weights is None else input_weights, **found)
    sizes = Weave2Sizes(own.shape[1], len(wmf.memory), wmf.head_width, wmf.d_state, input_weights is not None)
    if problem := misfit(weights, sizes) or misfit(running, sizes):
        return problem
    norm, bn, pixels = wmf._modules["norm"], wmf._modules["bn"], own.numel() // own.shape[1]
    if bn.training and (bn.momentum is None or pixels == 1):
        return "its BatchNorm has no momentum, or only one pixel to measure"

    dtype = output_dtype(own, weights.pointwise)
    gpu = _gpu_options(own, dtype, bn, bn, running) if backend == "triton" else _ON_THE_CPU
    if bn.training and (group := _group_of(bn)) is not None:
        if gpu.out_batches is None:
            return "SyncBatchNorm is fused only on a GPU, outside torch.compile"
        gpu = gpu._replace(group=group.group_name)

    own, neighbour, has_gradient = kept_for_backward(own, neighbour, weights)
    kept = weave2_kept_floats(own, sizes, gpu.storage) if has_gradient or bn.training else 0
    inputs = Weave2Inputs(
        own, neighbour, weights, running, sizes.heads, norm.eps, bn.eps, pools, bn.training, kept, dtype, gpu
    )
    try:
        out, moments, _ = weave2(inputs)
    except _NeedsItsKernels:
        return "its kernels cannot run"
    if bn.training and (gpu.out_batches is None or backends.backend_for(own) != backend):  # Or the kernels have.
        track(bn, moments[0], moments[1], pixels)
    return out


def run_layers(wmf: Any, inputs: Weave2Inputs, x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
    """What the operator makes of the two maps, from the layers of a blank WMF2 of its sizes."""
    if inputs.gpu.group:
        raise _NeedsItsKernels("under SyncBatchNorm a fused node has no other derivatives: see `use_fast_path`")
    wmf.train(inputs.measures)
    wmf.norm.eps, wmf.bn.eps, wmf.bn.momentum, wmf.bn.num_batches_tracked = (
        inputs.norm_epsilon,
        inputs.bn_epsilon,
        1.0,
        None,
    )
    moments = Weave2Moments(*(x.clone() for x in inputs.running))
    out = _WIRING.run(wmf, inputs.weights._asdict() | moments._asdict(), x1, x2)
    if not inputs.measures:
        return (out,)
    return out, torch.stack((moments.mean, moments.variance * (1 - x1.shape[1] / x1.numel())))
