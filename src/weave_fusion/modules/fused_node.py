"""A WMF, alone or with its node's resizing and weighting, as the operator `node`."""

from typing import Any

import torch
from torch import Tensor

from weave_fusion.modules.fused import Plain, Wiring, output_dtype, plain_conv
from weave_fusion.modules.layout import ChannelNorm
from weave_fusion.modules.node_calls import (
    EITHER_NORM,
    NeedsItsKernels,
    kept_for_backward,
    kernels_have_tracked,
    options_for,
    require_one_process,
    track,
)
from weave_fusion.modules.ss2d import SS2D, PartialSS2D
from weave_fusion.ops.node import (
    Epsilons,
    Moments,
    NodeInputs,
    NodeSizes,
    NodeWeights,
    kept_floats,
    misfit,
    node,
)

_WIRING = Wiring(
    {
        "scan": Plain(PartialSS2D),
        "scan.norm": Plain(ChannelNorm),
        "scan.ss2d": Plain(SS2D),
        "scan.ss2d.in_proj": plain_conv(1, bias=None),
        "scan.ss2d.in_bn": EITHER_NORM,
        "scan.ss2d.conv": plain_conv(3),
        "scan.ss2d.out_norm": Plain(ChannelNorm),
        "scan.ss2d.out_proj": plain_conv(1, bias=None),
        "scan.ss2d.out_bn": EITHER_NORM,
        "mix": plain_conv(1),
    },
    norm_gain="scan.norm.weight",
    norm_shift="scan.norm.bias",
    in_proj="scan.ss2d.in_proj.weight",
    in_bn_gain="scan.ss2d.in_bn.weight",
    in_bn_shift="scan.ss2d.in_bn.bias",
    in_mean="scan.ss2d.in_bn.running_mean",
    in_variance="scan.ss2d.in_bn.running_var",
    conv="scan.ss2d.conv.weight",
    conv_bias="scan.ss2d.conv.bias",
    token_proj="scan.ss2d.token_weight",
    dt_proj="scan.ss2d.dt_weight",
    dt_bias="scan.ss2d.dt_bias",
    A_log="scan.ss2d.A_log",
    skip="scan.ss2d.skip",
    out_norm_gain="scan.ss2d.out_norm.weight",
    out_norm_shift="scan.ss2d.out_norm.bias",
    out_proj="scan.ss2d.out_proj.weight",
    out_bn_gain="scan.ss2d.out_bn.weight",
    out_bn_shift="scan.ss2d.out_bn.bias",
    out_mean="scan.ss2d.out_bn.running_mean",
    out_variance="scan.ss2d.out_bn.running_var",
    mix="mix.weight",
    mix_bias="mix.bias",
)


def _norms(wmf: Any) -> tuple[Any, ...]:
    """In the order of `Epsilons`."""
    partial = wmf._modules["scan"]._modules
    inner = partial["ss2d"]._modules
    return partial["norm"], inner["in_bn"], inner["out_norm"], inner["out_bn"]


def run_fused(
    wmf: Any, backend: str, own: Tensor, neighbour: Tensor, input_weights: Tensor | None = None, pools: bool = False
) -> Tensor | str:
    """The channels-last output, or why only the layers will do. With `input_weights`, a whole node's output."""
    if isinstance(found := _WIRING.read(wmf), str):
        return found
    found["input_weights"] = own.new_empty(0) if input_weights is None else input_weights
    weights = NodeWeights(*[found[name] for name in NodeWeights._fields])
    running = Moments(*[found[name] for name in Moments._fields])
    ss2d, (_, in_bn, _, out_bn) = wmf._modules["scan"]._modules["ss2d"], (norms := _norms(wmf))
    sizes = NodeSizes(own.shape[1], ss2d.scans, ss2d.channels, ss2d.d_state, ss2d.rank, input_weights is not None)
    if problem := misfit(weights, sizes) or misfit(running, sizes):
        return problem
    measures, epsilons, dtype = in_bn.training, Epsilons(*[norm.eps for norm in norms]), output_dtype(own, weights.mix)
    if isinstance(gpu := options_for(backend, own, neighbour, dtype, (in_bn, out_bn), running), str):
        return gpu

    own, neighbour, has_gradient = kept_for_backward(own, neighbour, weights)
    kept = kept_floats(own, sizes, gpu.storage) if has_gradient or measures else 0
    inputs = NodeInputs(own, neighbour, weights, running, epsilons, pools, measures, kept, dtype, gpu)
    try:
        out, moments, _ = node(inputs)
    except NeedsItsKernels:
        return "its kernels cannot run"
    if measures and not kernels_have_tracked(gpu, backend, own):
        batch, tokens = Moments.viewing(moments), _count_tokens(own)
        track(in_bn, batch.in_mean, batch.in_variance, tokens)
        track(out_bn, batch.out_mean, batch.out_variance, tokens)
    return out


def _count_tokens(own: Tensor) -> int:
    return 2 * own.shape[0] * own.shape[2] * own.shape[3]


def run_layers(wmf: Any, inputs: NodeInputs, x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
    """What the operator makes of the two maps, from the layers of a blank WMF of its sizes."""
    require_one_process(inputs.gpu)
    for norm, epsilon in zip(_norms(wmf.train(inputs.measures)), inputs.epsilons, strict=True):
        norm.eps, norm.momentum, norm.num_batches_tracked = epsilon, 1.0, None
    moments = Moments(*(x.clone() for x in inputs.running))
    out = _WIRING.run(wmf, inputs.weights._asdict() | moments._asdict(), x1, x2)
    if not inputs.measures:
        return (out,)
    biased = torch.cat((moments.in_variance, moments.out_variance)) * (1 - 1 / _count_tokens(x1))
    return out, torch.stack((torch.cat((moments.in_mean, moments.out_mean)), biased))
