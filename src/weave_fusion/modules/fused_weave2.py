"""A WMF2, alone or with its node's resizing and weighting, as the operator `weave2`."""

from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion.modules.fused import Plain, Wiring, output_dtype, plain_conv
from weave_fusion.modules.node_calls import (
    EITHER_NORM,
    NeedsItsKernels,
    kept_for_backward,
    kernels_have_tracked,
    options_for,
    require_one_process,
    track,
)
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
        "bn": EITHER_NORM,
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
    if bn.training and pixels == 1:
        return "its BatchNorm has only one pixel to measure"
    dtype = output_dtype(own, weights.pointwise)
    if isinstance(gpu := options_for(backend, own, neighbour, dtype, (bn,), running), str):
        return gpu

    own, neighbour, has_gradient = kept_for_backward(own, neighbour, weights)
    kept = weave2_kept_floats(own, sizes, gpu.storage) if has_gradient or bn.training else 0
    inputs = Weave2Inputs(
        own, neighbour, weights, running, sizes.heads, norm.eps, bn.eps, pools, bn.training, kept, dtype, gpu
    )
    try:
        out, moments, _ = weave2(inputs)
    except NeedsItsKernels:
        return "its kernels cannot run"
    if bn.training and not kernels_have_tracked(gpu, backend, own):
        track(bn, moments[0], moments[1], pixels)
    return out


def run_layers(wmf: Any, inputs: Weave2Inputs, x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
    """What the operator makes of the two maps, from the layers of a blank WMF2 of its sizes."""
    require_one_process(inputs.gpu)
    wmf.train(inputs.measures)
    wmf.norm.eps, wmf.bn.eps = inputs.norm_epsilon, inputs.bn_epsilon
    wmf.bn.momentum, wmf.bn.num_batches_tracked = 1.0, None
    moments = Weave2Moments(*(x.clone() for x in inputs.running))
    out = _WIRING.run(wmf, inputs.weights._asdict() | moments._asdict(), x1, x2)
    if not inputs.measures:
        return (out,)
    return out, torch.stack((moments.mean, moments.variance * (1 - x1.shape[1] / x1.numel())))
