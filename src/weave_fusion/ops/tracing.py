"""What code must know when a tracer, an exporter or a transform of PyTorch's is following it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_IS_OLD = torch.__version__ < "2.14"  # In 2.11, `is_exporting()` is also true under `torch.compile`.


def is_exported() -> bool:
    """An exported model holds standard operators only."""
    compiler: Any = torch.compiler
    return torch.jit.is_tracing() or (compiler._is_exporting_flag if _IS_OLD else compiler.is_exporting())


def is_transformed() -> bool:
    """Under `torch.func` and forward-mode AD, which would take an operator of ours for a constant."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_fixed(size: Any) -> bool:
    """False where the traced code may later run at another size."""
    if torch.compiler.is_dynamo_compiling():  # There, a symbol passes for an int.
        return torch.fx.experimental.symbolic_shapes.has_static_value(size)
    return isinstance(size, int)


def example_size(size: Any, unknown: int | None = None) -> int:
    """The size as a plain number. With `unknown`, that stands for a symbol, which thus stays free."""
    if isinstance(size, Tensor):
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return int(size)
    return int(size) if unknown is None or is_fixed(size) else unknown


def zero_padded(x: Tensor, amounts: Sequence[Any], most: int) -> Tensor:
    """`F.pad`, by amounts that follow from sizes and are at most `most`.

    onnxslim 0.1.101, which Ultralytics runs on its exports, moves such a padding in a trace to the wrong side.
    """
    if not torch.jit.is_tracing():
        return F.pad(x, amounts)
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if not (is_fixed(before) and is_fixed(after) and before == after == 0):
            dim, wide = x.ndim - 1 - axis, F.pad(x, (0, 0) * axis + (most, most))
            x = wide.narrow(dim, most - before, before + x.shape[dim] + after)
    return x


def valid_while(x: Tensor, *margins: Any) -> Tensor:
    """x, in a graph that fails at any sizes that make a margin negative.

    A trace and an ONNX file hold only the branch that their example took, and keep no assertions. Empty and negative
    sizes pass in OpenVINO, but stacking vectors of two lengths is an error in every runtime.
    """
    for margin in margins if is_exported() else ():
        if not is_fixed(margin):
            # 1 if it is negative, else more. OpenCV cannot clamp an integer, and torch 2.11 cannot save a symbol's abs.
            count: Any = (
                margin + 2 + abs(margin + 1) if isinstance(margin, Tensor) else 3 + 2 * torch.sym_max(margin, -1)
            )
            pairs = [torch.arange(size, device=x.device).narrow(0, 0, 2) for size in (count, 2)]
            x = x + torch.stack(pairs).min()
    return x
