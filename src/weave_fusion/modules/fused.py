"""Runs a WMF as one fused operator, whenever that computes what its layers would."""

from typing import Any

import torch
from torch import Tensor

from weave_fusion.modules.layout import ChannelNorm
from weave_fusion.modules.ss2d import SS2D, PartialSS2D
from weave_fusion.ops import backends
from weave_fusion.ops.checks import is_autocasting
from weave_fusion.ops.node import node
from weave_kernels.interface import Epsilons, Moments, NodeInputs, NodeWeights
from weave_kernels.layers import is_exported, is_plain, is_plain_batch_norm, is_plain_conv

_WIDEST_ON_A_GPU = 256  # A program holds whole rows in registers.


def _has_kernels(x: Tensor) -> bool:
    if x.shape[0] == 0 or is_exported():
        return False
    backend = backends.backend_for(x)
    return backend == "cpu" or (backend == "triton" and x.shape[1] <= _WIDEST_ON_A_GPU and torch.version.hip is None)


def run_fused(
    wmf: Any, own: Tensor, neighbour: Tensor, input_weights: Tensor | None = None, pools: bool = False
) -> Tensor | None:
    """The channels-last output, or None where only the layers will do. With `input_weights`, a whole node's output."""
    partial, mix = wmf.scan, wmf.mix
    if not (_has_kernels(own) and is_plain(partial, PartialSS2D) and is_plain(ss2d := partial.ss2d, SS2D)):
        return None
    norm, in_proj, in_bn, conv = partial.norm, ss2d.in_proj, ss2d.in_bn, ss2d.conv
    out_norm, out_proj, out_bn = ss2d.out_norm, ss2d.out_proj, ss2d.out_bn
    convs = ((in_proj, 1, False), (conv, 3, True, True), (out_proj, 1, False), (mix, 1, True))
    if not (
        all(is_plain_conv(*description) for description in convs)
        and all(is_plain(layer, ChannelNorm) for layer in (norm, out_norm))
        and all(is_plain_batch_norm(layer) and layer.training == in_bn.training for layer in (in_bn, out_bn))
    ):
        return None
    weights = NodeWeights(
        own.new_empty(0) if input_weights is None else input_weights, norm.weight, norm.bias,
        in_proj.weight, in_bn.weight, in_bn.bias, conv.weight, conv.bias,
        ss2d.token_weight, ss2d.dt_weight, ss2d.dt_bias, ss2d.A_log, ss2d.skip,
        out_norm.weight, out_norm.bias, out_proj.weight, out_bn.weight, out_bn.bias, mix.weight, mix.bias,
    )  # fmt: skip
    running = Moments(in_bn.running_mean, in_bn.running_var, out_bn.running_mean, out_bn.running_var)
    epsilons = Epsilons(norm.eps, in_bn.eps, out_norm.eps, out_bn.eps)
    if is_autocasting(own):
        dtype = torch.get_autocast_dtype(own.device.type)
    elif (dtype := own.dtype) != weights.mix.dtype:
        raise ValueError(f"the maps are {dtype}, but WMF's weights are {weights.mix.dtype}")
    out, moments = node(
        NodeInputs(own, neighbour, weights, None if in_bn.training else running, epsilons, pools), dtype
    )
    if in_bn.training:
        batch, tokens = Moments.viewing(moments), 2 * own.shape[0] * own.shape[2] * own.shape[3]
        _track(in_bn, batch.in_mean, batch.in_variance, tokens)
        _track(out_bn, batch.out_mean, batch.out_variance, tokens)
    return out


def _track(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1)))):
        running.lerp_(latest.to(running.dtype), norm.momentum)
    norm.num_batches_tracked.add_(1)
