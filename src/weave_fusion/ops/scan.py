"""The scan as a PyTorch operator, with fake tensors, autograd, autocast and a FLOP count. Shapes: see `reference`."""

from collections.abc import Sequence
from functools import cache, reduce
from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from weave_fusion.ops import backends, portable
from weave_fusion.ops.checks import require_one_device
from weave_fusion.ops.operators import library, register
from weave_fusion.ops.reference import state_dtype
from weave_fusion.ops.tracing import is_exported
from weave_kernels.interface import ScanInputs

MAX_STATES = 256

_MODULES = {
    "cpu": "weave_kernels.cpu.scan",
    "triton": "weave_kernels.triton.scan",
    "reference": "weave_fusion.ops.reference",
    "mamba_ssm": "weave_fusion.ops.mamba_ssm",
}
_INPUTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor skip, Tensor bias, bool softplus, int directions"
)

library.define(f"scan(str backend, {_INPUTS}) -> (Tensor, Tensor)", tags=[torch.Tag.needs_exact_strides])
library.define(
    f"scan_backward(str backend, Tensor dy, Tensor dlast, {_INPUTS}) -> ({', '.join(['Tensor'] * 7)})",
    tags=[torch.Tag.needs_exact_strides],
)
_scan, _scan_backward = torch.ops.weave_fusion.scan, torch.ops.weave_fusion.scan_backward


def scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """The output and the last state, both in float32 or wider: a long memory can overflow float16."""
    if is_exported():
        return portable.scan(inputs)
    return _scan.default(backends.request.backend, *inputs)


@cache
def _load(backend: str) -> ModuleType:
    return import_module(_MODULES[backend])


def _empty_like(x: Tensor, inputs: ScanInputs) -> Tensor:
    """Keeps Mamba's layout, tokens last, so that its users pay for no transposed copy."""
    dtype = state_dtype(inputs.u)
    if x.ndim == 5 and inputs.directions == 1 and x.stride(4) != 1:
        batch, height, width, groups, size = x.shape
        return x.new_empty((batch, groups, size, height, width), dtype=dtype).permute(0, 3, 4, 1, 2)
    return x.new_empty(x.shape, dtype=dtype)


def _allocate_outputs(backend: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = ScanInputs(*arguments)
    require_one_device(*inputs.tensors)
    (*tokens, groups, channels), states = inputs.u.shape, inputs.A.shape[-1]
    per_state, per_channel = (*tokens, groups, states), (groups, channels)
    shapes = [x.shape for x in inputs.tensors]
    if shapes[1:] != [shapes[0], (*per_channel, states), per_state, per_state, per_channel, per_channel]:
        raise ValueError(
            f"u, delta, A, B, C, skip and bias do not fit together: their shapes are {[*map(list, shapes)]}"
        )
    y = _empty_like(inputs.delta, inputs)
    return y, y.new_empty((y.shape[0], *inputs.A.shape))


def _allocate_gradients(backend: str, dy: Tensor, dlast: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    inputs = ScanInputs(*arguments)
    return tuple(_empty_like(x, inputs) for x in inputs.tensors)


def _forward(backend: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = ScanInputs(*arguments)
    y, last = _allocate_outputs(backend, *arguments)
    if y.numel() == 0:
        return y, last.zero_()
    _load(backends.resolve(backend, inputs.u)).scan_forward(inputs, y, last)
    return y, last


def _backward(backend: str, dy: Tensor, dlast: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    inputs = ScanInputs(*arguments)
    gradients = _allocate_gradients(backend, dy, dlast, *arguments)
    if dy.numel() == 0:
        return tuple(gradient.zero_() for gradient in gradients)
    _load(backends.resolve(backend, inputs.u)).scan_backward(inputs, dy, dlast, gradients)
    return gradients


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.backend, *tensors, ctx.softplus, ctx.directions = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor, dlast: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _scan_backward.default(ctx.backend, dy, dlast, *ctx.saved_tensors, ctx.softplus, ctx.directions)
    return None, *gradients, None, None


def _autocast(backend: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The per-token tensors meet at the widest of their precisions; A, skip and bias are never narrowed."""
    inputs = ScanInputs(*arguments)
    per_token = {name: getattr(inputs, name) for name in ("u", "delta", "B", "C")}
    dtype = reduce(torch.promote_types, (x.dtype for x in per_token.values()))
    with torch.autocast("cpu", enabled=False), torch.autocast(inputs.u.device.type, enabled=False):
        return _scan.default(backend, *inputs._replace(**{name: x.to(dtype) for name, x in per_token.items()}))


register("scan", _forward, _allocate_outputs, _differentiate, _remember)
register("scan_backward", _backward, _allocate_gradients)
library.impl("scan", _autocast, "AutocastCPU")
library.impl("scan", _autocast, "AutocastCUDA")


@register_flop_formula(_scan)
def scan_flops(backend: str, u: Sequence[int], delta: Sequence[int], A: Sequence[int], *_: Any, **__: Any) -> int:
    """The paper counts 5N + 1 multiply-adds per channel, token and direction; PyTorch counts each as two."""
    return 2 * prod(u) * (5 * A[-1] + 1)


@register_flop_formula(_scan_backward)
def _scan_backward_flops(backend: str, dy: Sequence[int], dlast: Sequence[int], *inputs: Any, **_: Any) -> int:
    return 2 * scan_flops(backend, *inputs)
