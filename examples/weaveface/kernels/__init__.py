"""DCNv3's sampling, with its softmax, as a PyTorch operator on Numba and Triton kernels.

`weaveface.model.deformable.deformable_sample` is the definition. The kernels are built from the parts in
`weave_kernels`, which ships in the same wheel.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from weave_fusion import backend_for

POINTS = 9
GROUP_WIDTH = 16

_library = torch.library.Library("weaveface", "FRAGMENT")
_INPUTS = "str backend, Tensor values, Tensor offsets, Tensor logits"
_library.define(f"sample({_INPUTS}) -> Tensor")
_library.define(f"sample_backward({_INPUTS}, Tensor dout) -> (Tensor, Tensor, Tensor)")
_sample, _sample_backward = torch.ops.weaveface.sample.default, torch.ops.weaveface.sample_backward.default


def has_kernels(x: Tensor) -> bool:
    """An exported model holds standard operators only."""
    is_exported = torch.jit.is_tracing() or torch.compiler.is_exporting()
    return not is_exported and x.numel() > 0 and backend_for(x) in ("cpu", "triton")


def sample(values: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    """`deformable_sample(values, offsets, logits.softmax(-1))`."""
    return _sample(backend_for(values), values, offsets, logits).to(values.dtype)


@cache
def _load(backend: str) -> ModuleType:
    return import_module(f"{__name__}.{backend}")


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape, dtype=torch.float32) for x in tensors)


def _checked(values: Tensor, offsets: Tensor, logits: Tensor) -> list[Tensor]:
    """The kernels read raw memory."""
    expected = [(*values.shape[:4], *tail) for tail in ((GROUP_WIDTH,), (POINTS, 2), (POINTS,))]
    found = [x.shape for x in (values, offsets, logits)]
    if found != expected or not values.device == offsets.device == logits.device:
        raise ValueError(f"values, offsets and logits must share a device and have shapes {expected}, not {found}")
    return [x.float().contiguous() for x in (values, offsets, logits)]


def _forward(backend: str, *inputs: Tensor) -> Tensor:
    (out,) = _like(inputs[0])
    _load(backend).sample(*_checked(*inputs), out)
    return out


def _backward(backend: str, values: Tensor, offsets: Tensor, logits: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
    dvalues, doffsets, dlogits = _like(values, offsets, logits)
    inputs = _checked(values, offsets, logits)
    _load(backend).sample_back(*inputs, dout.contiguous(), dvalues.zero_(), doffsets, dlogits)
    return dvalues, doffsets, dlogits


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend = inputs[0]
    ctx.save_for_backward(*inputs[1:])


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_sample_backward(ctx.backend, *ctx.saved_tensors, dout)


_library.impl("sample", _forward, "CompositeExplicitAutograd")
_library.impl("sample_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(_sample, lambda _, values, *others: _like(values)[0], lib=_library)
torch.library.register_fake(_sample_backward, lambda _, *tensors: _like(*tensors[:3]), lib=_library)
torch.library.register_autograd(
    _sample, torch.autograd.function.once_differentiable(_differentiate), setup_context=_remember, lib=_library
)
