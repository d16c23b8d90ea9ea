"""Interleaving two feature maps column by column, and back."""

import torch
from torch import Tensor

from weave_fusion.ops.checks import require_same


def is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.stride(1) == 1 and x.shape[1] > 1


def weave(x1: Tensor, x2: Tensor) -> Tensor:
    """Interleaves two `[..., W]` maps into one `[..., 2W]` map in the memory format of `x1`, even columns from `x1`.

    >>> weave(torch.tensor([[1, 2]]), torch.tensor([[10, 20]]))
    tensor([[ 1, 10,  2, 20]])
    """
    for attribute in ("shape", "dtype", "device"):
        require_same(attribute, x1=x1, x2=x2)
    if x1.ndim == 0:
        raise ValueError("x1 and x2 must have a width to weave, but their shape is []")
    if is_channels_last(x1):
        return torch.stack((x1.permute(0, 2, 3, 1), x2.permute(0, 2, 3, 1)), 3).flatten(2, 3).permute(0, 3, 1, 2)
    return torch.stack((x1, x2), -1).flatten(-2)


def deweave(x: Tensor) -> tuple[Tensor, Tensor]:
    """The exact inverse of `weave`: views of the even and of the odd columns of a `[..., 2W]` map.

    >>> deweave(torch.tensor([[1, 10, 2, 20]]))
    (tensor([[1, 2]]), tensor([[10, 20]]))
    """
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"a woven map has an even width, but the shape is {list(x.shape)}")
    return x[..., 0::2], x[..., 1::2]
