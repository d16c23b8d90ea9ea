"""A WMF, alone or with its node's resizing and weighting, as the operator `node`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from weave_fusion.modules.fused import Plain, Wiring, output_dtype, plain_conv
from weave_fusion.modules.layout import ChannelNorm
from weave_fusion.modules.ss2d import SS2D, PartialSS2D
from weave_fusion.ops import backends
from weave_fusion.ops.checks import is_autocasting
from weave_fusion.ops.node import (
    Epsilons,
    GpuOptions,
    Moments,
    NodeInputs,
    NodeSizes,
    NodeWeights,
    kept_floats,
    misfit,
    node,
)
from weave_fusion.ops.operators import is_observed

_MOST_PIXELS_ON_A_GPU = 2**29  # Tokens are counted in 32 bits.
_ON_THE_CPU = GpuOptions()
BATCH_NORM = Plain(nn.BatchNorm2d, track_running_stats=True)
_SYNC_BATCH_NORM = Plain(nn.SyncBatchNorm, track_running_stats=True)


class _EitherBatchNorm(Plain):
    def why_not(self, layer: Any) -> str | None:
        return _SYNC_BATCH_NORM.why_not(layer) if type(layer) is nn.SyncBatchNorm else Plain.why_not(self, layer)


class _NeedsItsKernels(RuntimeError):
    """The operator's definition sees only this process's batch."""


_EITHER_NORM = _EitherBatchNorm(nn.BatchNorm2d, track_running_stats=True)
_WIRING = Wiring(
    {
        "scan": Plain(PartialSS2D),
        "scan.norm": Plain(ChannelNorm),
        "scan.ss2d": Plain(SS2D),
        "scan.ss2d.in_proj": plain_conv(1, bias=None),
        "scan.ss2d.in_bn": _EITHER_NORM,
        "scan.ss2d.conv": plain_conv(3),
        "scan.ss2d.out_norm": Plain(ChannelNorm),
        "scan.ss2d.out_proj": plain_conv(1, bias=None),
        "scan.ss2d.out_bn": _EITHER_NORM,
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
    if backend == "triton" and (
        max(own.numel(), neighbour.numel()) > _MOST_PIXELS_ON_A_GPU * own.shape[1] or torch.version.hip
    ):
        return f"the GPU's kernels take up to {_MOST_PIXELS_ON_A_GPU:,} pixels, on NVIDIA's cards"
    if isinstance(found := _WIRING.read(wmf), str):
        return found
    found["input_weights"] = own.new_empty(0) if input_weights is None else input_weights
    weights = NodeWeights(*[found[name] for name in NodeWeights._fields])
    running = Moments(*[found[name] for name in Moments._fields])
    ss2d, (_, in_bn, _, out_bn) = wmf._modules["scan"]._modules["ss2d"], (norms := _norms(wmf))
    sizes = NodeSizes(own.shape[1], ss2d.scans, ss2d.channels, ss2d.d_state, ss2d.rank, input_weights is not None)
    if problem := misfit(weights, sizes) or misfit(running, sizes):
        return problem
    measures = in_bn.training
    if out_bn.training != measures:
        return "only one of its BatchNorms is training"
    if measures and (in_bn.momentum is None or out_bn.momentum is None):
        return "a BatchNorm has no momentum"
    epsilons, dtype = Epsilons(*[norm.eps for norm in norms]), output_dtype(own, weights.mix)
    gpu = _gpu_options(own, dtype, in_bn, out_bn, running) if backend == "triton" else _ON_THE_CPU
    if measures and (groups := (_group_of(in_bn), _group_of(out_bn))) != (None, None):
        if gpu.in_batches is None or groups[0] is not groups[1]:
            return "SyncBatchNorm is fused only on a GPU, outside torch.compile, and within one group"
        gpu = gpu._replace(group=groups[0].group_name)

    own, neighbour, has_gradient = kept_for_backward(own, neighbour, weights)
    kept = kept_floats(own, sizes, gpu.storage) if has_gradient or measures else 0
    inputs = NodeInputs(own, neighbour, weights, running, epsilons, pools, measures, kept, dtype, gpu)
    try:
        out, moments, _ = node(inputs)
    except _NeedsItsKernels:
        return "its kernels cannot run"
    if measures and (gpu.in_batches is None or backends.backend_for(own) != backend):  # Or the kernels have tracked.
        batch, tokens = Moments.viewing(moments), _count_tokens(own)
        track(in_bn, batch.in_mean, batch.in_variance, tokens)
        track(out_bn, batch.out_mean, batch.out_variance, tokens)
    return out


def _group_of(norm: Any) -> Any:
    """The processes whose batches a training norm takes together, if there are several."""
    if type(norm) is not nn.SyncBatchNorm or not (dist.is_available() and dist.is_initialized()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _gpu_options(own: Tensor, dtype: torch.dtype, in_bn: Any, out_bn: Any, running: Moments) -> GpuOptions:
    storage = dtype if is_autocasting(own) else torch.float32
    if not in_bn.training or is_observed() or not all(map(Tensor.is_contiguous, running)):
        return GpuOptions(storage)
    batches = [norm._buffers.get("num_batches_tracked") for norm in (in_bn, out_bn)]
    if any(type(x) is not Tensor or x.device != own.device or x.numel() != 1 for x in batches):
        return GpuOptions(storage)
    return GpuOptions(storage, batches[0], batches[1], float(in_bn.momentum), float(out_bn.momentum))


def kept_for_backward(own: Tensor, neighbour: Tensor, weights: Any) -> tuple[Tensor, Tensor, bool]:
    """The two maps, and whether there is a backward pass to read them.

    Those that the layers would not keep, a caller may overwrite, so they are copied.
    """
    if not (torch.is_grad_enabled() and any([x.requires_grad for x in (own, neighbour, *weights)])):  # noqa: C419
        return own, neighbour, False
    if not weights.input_weights.requires_grad:
        own = own.clone(memory_format=torch.channels_last)
    return own, neighbour.clone(memory_format=torch.channels_last), True


def _count_tokens(own: Tensor) -> int:
    return 2 * own.shape[0] * own.shape[2] * own.shape[3]


def track(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1)))):
        running.lerp_(latest.to(running.dtype), norm.momentum)
    norm.num_batches_tracked.add_(1)


def run_layers(wmf: Any, inputs: NodeInputs, x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
    """What the operator makes of the two maps, from the layers of a blank WMF of its sizes."""
    if inputs.gpu.group:
        raise _NeedsItsKernels("under SyncBatchNorm a fused node has no other derivatives: see `use_fast_path`")
    for norm, epsilon in zip(_norms(wmf.train(inputs.measures)), inputs.epsilons, strict=True):
        norm.eps, norm.momentum, norm.num_batches_tracked = epsilon, 1.0, None
    moments = Moments(*(x.clone() for x in inputs.running))
    out = _WIRING.run(wmf, inputs.weights._asdict() | moments._asdict(), x1, x2)
    if not inputs.measures:
        return (out,)
    biased = torch.cat((moments.in_variance, moments.out_variance)) * (1 - 1 / _count_tokens(x1))
    return out, torch.stack((torch.cat((moments.in_mean, moments.out_mean)), biased))
