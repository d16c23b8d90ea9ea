"""What both fused nodes need around their operators: the GPU's limits, BatchNorm's bookkeeping, and the kept maps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from weave_fusion.modules.fused import Plain
from weave_fusion.ops import backends
from weave_fusion.ops.checks import is_autocasting
from weave_fusion.ops.node import GpuOptions
from weave_fusion.ops.operators import is_observed

_MOST_PIXELS_ON_A_GPU = 2**29  # Tokens are counted in 32 bits.
_ON_THE_CPU = GpuOptions()
_SYNC_BATCH_NORM = Plain(nn.SyncBatchNorm, track_running_stats=True)


class _EitherBatchNorm(Plain):
    def why_not(self, layer: Any) -> str | None:
        return _SYNC_BATCH_NORM.why_not(layer) if type(layer) is nn.SyncBatchNorm else Plain.why_not(self, layer)


class NeedsItsKernels(RuntimeError):
    """The operator's definition sees only this process's batch."""


EITHER_NORM = _EitherBatchNorm(nn.BatchNorm2d, track_running_stats=True)


def options_for(
    backend: str, own: Tensor, neighbour: Tensor, dtype: torch.dtype, norms: Sequence[Any], running: Sequence[Tensor]
) -> GpuOptions | str:
    """For a node with these BatchNorms and their running moments, or why only the layers will do."""
    first, last, gpu = norms[0], norms[-1], _ON_THE_CPU
    if last.training != first.training:
        return "only one of its BatchNorms is training"
    if first.training and (first.momentum is None or last.momentum is None):
        return "a BatchNorm has no momentum"
    if backend == "triton":
        if max(own.numel(), neighbour.numel()) > _MOST_PIXELS_ON_A_GPU * own.shape[1] or torch.version.hip:
            return f"the GPU's kernels take up to {_MOST_PIXELS_ON_A_GPU:,} pixels, on NVIDIA's cards"
        gpu = _gpu_options(own, dtype, first, last, running)
    if first.training and (groups := (_group_of(first), _group_of(last))) != (None, None):
        if gpu.in_batches is None or groups[0] is not groups[1]:
            return "SyncBatchNorm is fused only on a GPU, outside torch.compile, and within one group"
        return gpu._replace(group=groups[0].group_name)
    return gpu


def _group_of(norm: Any) -> Any:
    """The processes whose batches a training norm takes together, if there are several."""
    if type(norm) is not nn.SyncBatchNorm or not (dist.is_available() and dist.is_initialized()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _gpu_options(own: Tensor, dtype: torch.dtype, in_bn: Any, out_bn: Any, running: Sequence[Tensor]) -> GpuOptions:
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


def kernels_have_tracked(gpu: GpuOptions, backend: str, own: Tensor) -> bool:
    return gpu.in_batches is not None and backends.backend_for(own) == backend


def track(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance * (count / (count - 1)))):
        running.lerp_(latest.to(running.dtype), norm.momentum)
    norm.num_batches_tracked.add_(1)


def require_one_process(gpu: GpuOptions) -> None:
    if gpu.group:
        raise NeedsItsKernels("under SyncBatchNorm a fused node has no other derivatives: see `use_fast_path`")
