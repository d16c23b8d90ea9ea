"""The scan as a PyTorch operator, with a FLOP count. Shapes: see `reference`."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from weave_fusion.ops import backends, portable, reference
from weave_fusion.ops.operators import Operator
from weave_fusion.ops.reference import state_dtype
from weave_kernels.interface import ScanInputs

MAX_STATES = 256


def scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """The output and the last state, both in float32 or wider: a long memory can overflow float16."""
    # Under autocast the per-token tensors meet at the widest of their precisions. A, skip and bias are never narrowed.
    u, delta, B, C = per_token = (inputs.u, inputs.delta, inputs.B, inputs.C)
    if not u.dtype == delta.dtype == B.dtype == C.dtype:
        dtype = reduce(torch.promote_types, [x.dtype for x in per_token])
        inputs = inputs.with_tensors(
            (u.to(dtype), delta.to(dtype), inputs.A, B.to(dtype), C.to(dtype), inputs.skip, inputs.bias)
        )
    return portable.scan(inputs) if backends.why_no_operators() else _scan(inputs)


def _check(inputs: ScanInputs) -> ScanInputs:
    (*tokens, groups, channels), states = inputs.u.shape, inputs.A.shape[-1]
    per_state, per_channel = (*tokens, groups, states), (groups, channels)
    shapes = [x.shape for x in inputs.tensors]
    if shapes[1:] != [shapes[0], (*per_channel, states), per_state, per_state, per_channel, per_channel]:
        raise ValueError(
            f"u, delta, A, B, C, skip and bias do not fit together: their shapes are {[*map(list, shapes)]}"
        )
    return inputs


def _empty_like(x: Tensor, inputs: ScanInputs) -> Tensor:
    """Keeps Mamba's layout, tokens last, so that its users pay for no transposed copy."""
    dtype = state_dtype(inputs.u)
    if x.ndim == 5 and inputs.directions == 1 and x.stride(4) != 1:
        _, height, width, groups, size = x.shape
        tokens = height * width  # Not a permuted view, which autograd would forbid its user to change.
        return x.new_empty_strided(x.shape, (groups * size * tokens, width, 1, size * tokens, tokens), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype)


def _allocate(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    y = _empty_like(inputs.delta, inputs)
    return y, y.new_empty((y.shape[0], *inputs.A.shape))


_scan = Operator(
    "scan",
    ScanInputs,
    {"cpu": "weave_kernels.cpu.scan", "triton": "weave_kernels.triton.scan", "mamba_ssm": "weave_fusion.ops.mamba_ssm"},
    _check,
    _allocate,
    differentiable=("u", "delta", "A", "B", "C", "skip", "bias"),
    allocate_gradient=_empty_like,
    outputs=2,
)
_scan.definitions.update(portable=portable.scan_in_bounded_memory, reference=reference.scan)


@register_flop_formula(_scan.forward.overloadpacket)
def _flops(backend: str, u: Sequence[int], delta: Sequence[int], A: Sequence[int], *_: Any, **__: Any) -> int:
    """The paper counts 5N + 1 multiply-adds per channel, token and direction; PyTorch counts each as two."""
    return 2 * prod(u) * (5 * A[-1] + 1)


@register_flop_formula(_scan.backward.overloadpacket)
def _backward_flops(backend: str, dy: Sequence[int], dlast: Sequence[int], *inputs: Any, **_: Any) -> int:
    return 2 * _flops(backend, *inputs)
