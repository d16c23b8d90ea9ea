"""Square anchors, and faces measured from them. An anchor is a row (centre x, centre y, side) in pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from weaveface.model.backbones import map_size

SIDES = ((16, 32), (64, 128), (256, 512))
POINT_UNIT = 0.1
SIZE_UNIT = 0.2
MIRRORED_LANDMARKS = [1, 0, 2, 4, 3]


def make_anchors(height: int, width: int, strides: Sequence[int], device: torch.device) -> Tensor:
    """`[anchors, 3]` in float32, ordered by level, y, x and side."""
    levels = []
    for stride, sides in zip(strides, SIDES, strict=True):
        ys, xs = ((torch.arange(map_size(size, stride), device=device) + 0.5) * stride for size in (height, width))
        y, x = torch.meshgrid(ys, xs, indexing="ij")
        columns = [column for side in sides for column in (x, y, torch.full_like(x, side))]
        levels.append(torch.stack(columns, dim=-1).reshape(-1, 3))
    return torch.cat(levels)


def corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def pairwise_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """torchvision's `box_iou`, a coordinate at a time and in place: several times faster, in less memory."""
    x1, y1, x2, y2 = boxes[:, :, None].unbind(1)
    left, top, right, bottom = others.T.contiguous()
    shared = x2.minimum(right).sub_(x1.maximum(left)).relu_().mul_(y2.minimum(bottom).sub_(y1.maximum(top)).relu_())
    return shared.div_(((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top)).sub_(shared))


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    """`[..., anchors, 4]`, from `x1 y1 x2 y2` to what the box head predicts."""
    low, high, centres, sides = boxes[..., :2], boxes[..., 2:], anchors[:, :2], anchors[:, 2:]
    shifts = ((low + high) / 2 - centres) / (POINT_UNIT * sides)
    return torch.cat([shifts, ((high - low) / sides).log() / SIZE_UNIT], dim=-1)


def decode_boxes(codes: Tensor, anchors: Tensor) -> Tensor:
    centres, sides = anchors[:, :2], anchors[:, 2:]
    return corners(centres + codes[..., :2] * (POINT_UNIT * sides), (codes[..., 2:] * SIZE_UNIT).exp() * sides)


def encode_landmarks(landmarks: Tensor, anchors: Tensor) -> Tensor:
    """`[..., anchors, 10]`, from five (x, y) to what the landmark head predicts."""
    return (landmarks - anchors[:, :2].repeat(1, 5)) / (POINT_UNIT * anchors[:, 2:])


def decode_landmarks(codes: Tensor, anchors: Tensor) -> Tensor:
    return anchors[:, :2].repeat(1, 5) + codes * (POINT_UNIT * anchors[:, 2:])
