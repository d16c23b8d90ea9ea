"""Registers a pair of kernels, forward and backward, as PyTorch operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Not `torch.library.custom_op`: its first call imports Dynamo, which takes seconds.
library = torch.library.Library("weave_fusion", "FRAGMENT")

Function = Callable[..., Any]


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("weave_fusion's kernels have no second derivative")


def register(
    name: str,
    run: Function,
    allocate: Function,
    differentiate: Function = _refuse_second_derivative,
    remember: Function | None = None,
) -> None:
    """`allocate` makes the outputs that `run` fills, so it serves fake tensors too."""
    operator = getattr(torch.ops.weave_fusion, name).default
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, allocate, lib=library)
    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=library)
