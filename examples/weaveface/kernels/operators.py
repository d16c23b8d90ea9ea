"""The kernels as PyTorch operators: whole layers on a CPU, and DCNv3's sampling on a GPU. Maps are `[B, H, W, C]`."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from weave_fusion import backend_for
from weave_kernels.layers import is_exported
from weaveface.kernels import GATE_SIZE, GROUP_WIDTH, POINTS, AttentionWeights, DeformableWeights

MOST_PIXELS = 2**24  # Of a map with its border, since the CPU's kernels count them in float32.

_library = torch.library.Library("weaveface", "FRAGMENT")


def kernels_for(x: Tensor) -> str | None:
    """The back end for a map, if it is neither empty nor vast nor being exported."""
    if is_exported() or x.dim() != 4 or x.numel() == 0 or (x.shape[1] + 5) * (x.shape[2] + 2) > MOST_PIXELS:
        return None
    return backend_for(x)


def sample(values: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    """`deformable_sample(values, offsets, logits.softmax(-1))`, on Triton."""
    return _sample(values, offsets, logits).to(values.dtype)


def deform(x: Tensor, weights: DeformableWeights, epsilon: float) -> Tensor:
    return _deform(x, *weights, epsilon).to(x.dtype)


def attend(x: Tensor, weights: AttentionWeights, epsilon: float) -> Tensor:
    """Has no gradient."""
    return _attend(x, *weights, epsilon).to(x.dtype)


@cache
def _load(name: str) -> ModuleType:
    return import_module(f"weaveface.kernels.{name}")


def _like(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=torch.float32) for x in tensors]


def _like_first(x: Tensor, *_: Any) -> Tensor:
    return _like(x)[0]


def _checked(tensors: Sequence[Tensor], shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """The kernels read raw memory."""
    found, devices = [x.shape for x in tensors], {x.device for x in tensors}
    if found != shapes or len(devices) > 1:
        raise ValueError(f"expected the shapes {shapes} on one device, not {found} on {devices}")
    return [x.float().contiguous() for x in tensors]


def _channels(x: Tensor) -> int:
    if x.shape[-1] % GROUP_WIDTH:
        raise ValueError(f"expected a multiple of {GROUP_WIDTH} channels, not {x.shape[-1]}")
    return x.shape[-1]


def _sample_inputs(*tensors: Tensor) -> list[Tensor]:
    return _checked(tensors, [(*tensors[0].shape[:4], *tail) for tail in ((GROUP_WIDTH,), (POINTS, 2), (POINTS,))])


def _run_sample(*inputs: Tensor) -> Tensor:
    out = _like_first(*inputs)
    _load("triton").sample(*_sample_inputs(*inputs), out)
    return out


def _run_sample_back(dout: Tensor, *inputs: Tensor) -> list[Tensor]:
    dvalues, *others = _like(*inputs)
    _load("triton").sample_back(*_sample_inputs(*inputs), dout.contiguous(), dvalues.zero_(), *others)
    return [dvalues, *others]


def _deform_inputs(x: Tensor, *arguments: Any) -> tuple[Tensor, DeformableWeights, float]:
    *weights, epsilon = arguments
    channels, out = _channels(x), _channels(weights[-1])
    points = channels // GROUP_WIDTH * POINTS
    matrices = [(channels, channels), (channels, 1, 3, 3), (channels,), (2 * points, channels), (points, channels)]
    shapes = [shape for matrix in (*matrices, (out, channels)) for shape in (matrix, matrix[:1])]
    x, *weights = _checked([x, *weights], [x.shape, *shapes])
    return x, DeformableWeights(*weights), epsilon


def _allocate_deformed(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(*x.shape[:3], arguments[-2].shape[0], dtype=torch.float32)


def _run_deform(*inputs: Any) -> Tensor:
    out = _allocate_deformed(*inputs)
    _load("cpu.deformable").forward(*_deform_inputs(*inputs), out)
    return out


def _run_deform_back(dout: Tensor, *inputs: Any) -> list[Tensor]:
    gradients = _like(*inputs[:-1])
    _load("cpu.deformable").backward(*_deform_inputs(*inputs), dout.contiguous(), *gradients)
    return gradients


def _run_attend(x: Tensor, *arguments: Any) -> Tensor:
    *weights, epsilon = arguments
    channels, hidden = _channels(x), weights[1].shape[0]
    shapes = [(hidden, channels), (hidden,), (channels, hidden), (channels,), (1, 2, GATE_SIZE, GATE_SIZE), *[(1,)] * 4]
    x, *weights = _checked([x, *weights], [x.shape, *shapes])
    out = _like_first(x)
    _load("cpu.attention").forward(x, AttentionWeights(*weights), epsilon, out)
    return out


def _define(name: str, signature: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    _library.define(name + signature)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"weaveface::{name}", allocate, lib=_library)
    return getattr(torch.ops.weaveface, name).default


def _operator(
    name: str,
    tensors: Sequence[str],
    scalars: Sequence[str],
    allocate: Callable[..., Tensor],
    run: Callable[..., Tensor],
    run_back: Callable[..., list[Tensor]] | None = None,
) -> Any:
    """`run_back` takes the output's gradient and the inputs, from which it recomputes all that it needs."""
    inputs = ", ".join([*(f"Tensor {each}" for each in tensors), *(f"float {each}" for each in scalars)])
    forward, count = _define(name, f"({inputs}) -> Tensor", run, allocate), len(tensors)
    if run_back is None:
        return forward
    backward = _define(
        f"{name}_backward", f"(Tensor dout, {inputs}) -> Tensor[]", run_back, lambda _, *given: _like(*given[:count])
    )

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.scalars = inputs[count:]
        ctx.save_for_backward(*inputs[:count])

    @torch.autograd.function.once_differentiable
    def differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(dout, *ctx.saved_tensors, *ctx.scalars), *[None] * len(scalars)

    torch.library.register_autograd(forward, differentiate, setup_context=remember, lib=_library)
    return forward


_sample = _operator("sample", ("values", "offsets", "logits"), (), _like_first, _run_sample, _run_sample_back)
_deform = _operator(
    "deform", ("x", *DeformableWeights._fields), ["epsilon"], _allocate_deformed, _run_deform, _run_deform_back
)
_attend = _operator("attend", ("x", *AttentionWeights._fields), ["epsilon"], _like_first, _run_attend)
