"""Brings a neighbouring level to a node's size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from weave_fusion.ops.tracing import example_size, valid_while, zero_padded


def is_finer(x: Tensor, height: int, width: int) -> bool:
    return x.shape[2] > height or x.shape[3] > width


def halves(x: Tensor, height: int, width: int) -> bool:
    return -1 <= 2 * height - x.shape[2] <= 1 and -1 <= 2 * width - x.shape[3] <= 1


def upsample(x: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(x, (height, width), mode="bilinear", align_corners=False)


def downsample(x: Tensor, height: int, width: int) -> Tensor:
    """A 3x3 max pool of stride 2 over zero padding, where the size halves, rounded up or down; else an adaptive one."""
    if halves(x, height, width):
        rows, columns = 2 * height + 1 - x.shape[2], 2 * width + 1 - x.shape[3]
        padded = zero_padded(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2), 1)
        return valid_while(F.max_pool2d(padded, 3, 2), rows, 2 - rows, columns, 2 - columns)
    if x.shape[2:] == (height, width):
        return valid_while(x, height * width - 2)  # Unequal sizes fail in the fusion.
    pooled = F.adaptive_max_pool2d(x, (height, width))
    if torch.jit.is_tracing():  # The other exporters fix these sizes themselves.
        return valid_while(pooled, -sum((size - example_size(size)) ** 2 for size in (*x.shape[2:], height, width)))
    return pooled


def resized(x: Tensor, height: int, width: int, direction: str | None) -> Tensor:
    """Without a direction, the sizes decide."""
    if direction:
        return (downsample if direction == "down" else upsample)(x, height, width)
    if is_finer(x, height, width):
        return valid_while(downsample(x, height, width), x.shape[2] * x.shape[3] - 2)
    return valid_while(upsample(x, height, width), height - x.shape[2], width - x.shape[3])
