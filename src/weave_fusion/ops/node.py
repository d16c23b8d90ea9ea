"""A whole WMF node as one PyTorch operator. The modules' layers are its definition; this is a faster way to them."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from weave_fusion.ops import backends
from weave_fusion.ops.checks import require_one_device
from weave_fusion.ops.operators import library, register
from weave_fusion.ops.scan import scan_flops
from weave_kernels.cpu.memory import recycled
from weave_kernels.interface import Epsilons, Moments, NodeInputs, NodeWeights, checkpoint_floats, kept_widths

_WEIGHTS = len(NodeWeights._fields)
_INPUTS = ", ".join(f"Tensor {name}" for name in ("own", "neighbour", *NodeWeights._fields))
_OPTIONS = "str backend, float[] epsilons, bool pools"
_RUNNING = ", ".join(f"Tensor? {name}" for name in Moments._fields)

library.define(f"node({_INPUTS}, {_OPTIONS}, {_RUNNING}, SymInt kept, ScalarType dtype) -> (Tensor, Tensor, Tensor)")
library.define(
    f"node_backward({_INPUTS}, {_OPTIONS}, bool is_running, Tensor moments, Tensor kept, Tensor dout)"
    " -> (Tensor, Tensor, Tensor)"
)
_node, _node_backward = torch.ops.weave_fusion.node, torch.ops.weave_fusion.node_backward


def node(inputs: NodeInputs, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The channels-last output and, without running moments, the batch's: see `weave_kernels.interface`."""
    tensors = (inputs.own, inputs.neighbour, *inputs.weights)
    keeps = inputs.running is None or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    options = (backends.request.backend, list(inputs.epsilons), inputs.pools)
    # The size is an argument because Inductor's disk cache sees an operator's arguments, but not its code.
    kept = _kept_floats(inputs.own, inputs.weights) if keeps else 0
    out, moments, _ = _node.default(*tensors, *options, *(inputs.running or [None] * 4), kept, dtype)
    return out, moments


def _kept_floats(own: Tensor, weights: NodeWeights) -> int:
    (batch, channels, height, width), (scans, scanned, states) = own.shape, weights.A_log.shape
    checkpoints = checkpoint_floats(batch, 2 * height * width, scans, scanned, states) if own.is_cpu else 0
    return batch * height * width * sum(kept_widths(channels, scanned)) + checkpoints


@cache
def _load(backend: str) -> ModuleType:
    return import_module(f"weave_kernels.{backend}.node")


def _channels_last(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(like.shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def _allocate_outputs(
    own: Tensor, neighbour: Tensor, *arguments: Any, recycles: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    require_one_device(own, neighbour, *arguments[:_WEIGHTS], *arguments[-6:-2])
    scanned, (kept, dtype) = NodeWeights(*arguments[:_WEIGHTS]).A_log.shape[1], arguments[-2:]
    moments = own.new_empty((2, 3 * scanned if kept > 0 else 0), dtype=torch.float32)
    return _channels_last(own, dtype), moments, recycled(kept) if recycles else moments.new_empty(kept)


def _allocate_gradients(own: Tensor, neighbour: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    down, dneighbour = _channels_last(own, torch.float32), _channels_last(neighbour, torch.float32)
    return down, dneighbour, down.new_empty(sum(x.numel() for x in arguments[:_WEIGHTS]))


@cache
def _sizes(channels: int, scans: int, scanned: int, states: int, rank: int) -> list[int]:
    """Of each weight after the first, then of each running moment."""
    per_scan = [scans * scanned * count for count in (rank + 2 * states, rank, 1, states, 1)]
    entry = [channels, channels, 2 * scanned**2, 2 * scanned, 2 * scanned, 9 * scanned, scanned]
    finish = [scanned, scanned, scanned**2, scanned, scanned, 2 * channels**2, channels]
    return [*entry, *per_scan, *finish, 2 * scanned, 2 * scanned, scanned, scanned]


def _inputs(
    own: Tensor, neighbour: Tensor, arguments: Sequence[Any], running: Sequence[Tensor]
) -> tuple[ModuleType, NodeInputs]:
    """The kernels read raw memory, so a weight of another size must not get that far."""
    backend, epsilons, pools = arguments[_WEIGHTS : _WEIGHTS + 3]
    tensors = [x.contiguous() for x in (*arguments[:_WEIGHTS], *running)]
    weights = NodeWeights(*tensors[:_WEIGHTS])
    sizes = _sizes(own.shape[1], *weights.A_log.shape, weights.dt_proj.shape[2])
    for name, x, size in zip(
        (*NodeWeights._fields, *Moments._fields), tensors, (weights[0].numel() and 2, *sizes), strict=False
    ):
        if x.numel() != size:
            raise ValueError(
                f"for maps of {own.shape[1]} channels, WMF's {name} must be {size} values, not {list(x.shape)}"
            )
    own, neighbour = (x.contiguous(memory_format=torch.channels_last) for x in (own, neighbour))
    moments = Moments(*tensors[_WEIGHTS:]) if running else None
    return _load(backends.resolve(backend, own)), NodeInputs(
        own, neighbour, weights, moments, Epsilons(*epsilons), pools
    )


def _forward(own: Tensor, neighbour: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    kernels, inputs = _inputs(own, neighbour, arguments, () if arguments[-3] is None else arguments[-6:-2])
    out, moments, kept = _allocate_outputs(own, neighbour, *arguments, recycles=own.is_cpu)
    if inputs.running and kept.numel():
        for target, value in zip(Moments.viewing(moments), inputs.running, strict=True):
            target.copy_(value)
    kernels.node_forward(inputs, out, moments, kept)
    return out, moments, kept


def _backward(own: Tensor, neighbour: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    is_running, moments, kept, dout = arguments[-4:]
    kernels, inputs = _inputs(own, neighbour, arguments, Moments.viewing(moments) if is_running else ())
    gradients = _allocate_gradients(own, neighbour, *arguments)
    kernels.node_backward(inputs, moments, kept, dout.contiguous(memory_format=torch.channels_last), *gradients)
    return gradients


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.options = (*inputs[2 + _WEIGHTS : 5 + _WEIGHTS], inputs[-3] is not None)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[: 2 + _WEIGHTS], *output[1:])


def _differentiate(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dout is None:
        return (None,) * len(ctx.needs_input_grad)
    own, neighbour, *weights, moments, kept = ctx.saved_tensors
    down, dneighbour, joined = _node_backward.default(own, neighbour, *weights, *ctx.options, moments, kept, dout)
    dweights = (part.view(x.shape) for part, x in zip(joined.split([x.numel() for x in weights]), weights, strict=True))
    return down, dneighbour, *dweights, *[None] * (len(ctx.needs_input_grad) - 2 - _WEIGHTS)


register("node", _forward, _allocate_outputs, _differentiate, _remember)
register("node_backward", _backward, _allocate_gradients)


@register_flop_formula(_node)
def _node_flops(own: Sequence[int], neighbour: Sequence[int], *arguments: Any, **_: Any) -> int:
    """What PyTorch counts for the layers: two for each weight of a product, per token or per pixel, and the scan."""
    shapes: Any = NodeWeights(*arguments[:_WEIGHTS])
    pixels = own[0] * own[2] * own[3]
    per_token = sum(map(prod, (shapes.in_proj, shapes.conv, shapes.token_proj, shapes.dt_proj, shapes.out_proj)))
    sequence = (2 * pixels, *shapes.skip)
    return 2 * pixels * (2 * per_token + prod(shapes.mix)) + scan_flops("", sequence, sequence, shapes.A_log)


@register_flop_formula(_node_backward)
def _node_backward_flops(*arguments: Any, **_: Any) -> int:
    return 2 * _node_flops(*arguments)
