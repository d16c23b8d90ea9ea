"""Argument checks whose errors show the offending values."""

from collections.abc import Collection

import torch
from torch import Tensor


def require_same(attribute: str, **tensors: Tensor) -> None:
    """Raises unless all the tensors agree in `attribute`: "shape", "dtype" or "device"."""
    first, *others = [getattr(tensor, attribute) for tensor in tensors.values()]
    if any(other != first for other in others):
        found = ", ".join(f"{name} has {getattr(tensor, attribute)}" for name, tensor in tensors.items())
        raise ValueError(f"expected the same {attribute}, but {found}")


def require_map(name: str, x: Tensor, channels: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.ndim != 4 or x.shape[1] != channels or x.shape[2] == 0 or x.shape[3] == 0:
        raise ValueError(f"{name} must have shape [batch, {channels}, height > 0, width > 0], not {list(x.shape)}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")


def is_autocasting(x: Tensor) -> bool:
    """Under autocast, tensors that belong together arrive in different precisions."""
    return not x.is_meta and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type)


def require_compatible(**tensors: Tensor) -> None:
    """One device and, outside autocast, one dtype."""
    require_same("device", **tensors)
    if not is_autocasting(next(iter(tensors.values()))):
        require_same("dtype", **tensors)
