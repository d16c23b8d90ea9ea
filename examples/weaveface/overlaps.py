"""Which boxes overlap, on the CPU, in time and memory that grow about as their number does.

torchvision's `nms` gives the same result, but its time is quadratic, and it takes as long to import as torch.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from weaveface.model.anchors import pairwise_iou

MERGE_IOU = 0.4
_BLOCK = 256


def are_one_face(boxes: Tensor, others: Tensor) -> Tensor:
    return pairwise_iou(boxes, others) > MERGE_IOU


def are_centred_in(boxes: Tensor, others: Tensor) -> Tensor:
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    return ((centres > others[:, :2]) & (centres < others[:, 2:])).all(2)


def find_pairs(boxes: Tensor, others: Tensor, test: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The rows and columns at which `test(boxes, others)` is true, which it may be only for boxes that touch."""
    if len(boxes) * len(others) <= 2 * _BLOCK**2 or len(boxes) == 1:
        rows, columns = test(boxes, others).nonzero(as_tuple=True)
        return rows, columns
    found = []
    for half in boxes[:, (boxes.amax(0) - boxes.amin(0)).argmax()].argsort().chunk(2):
        part = boxes[half]
        near = ((others[:, :2] <= part[:, 2:].amax(0)) & (others[:, 2:] >= part[:, :2].amin(0))).all(1).nonzero()[:, 0]
        rows, columns = find_pairs(part, others[near], test)
        found.append(torch.stack([half[rows], near[columns]]))
    rows, columns = torch.cat(found, 1)
    return rows, columns


def _survivors(boxes: Tensor) -> Tensor:
    """For boxes that come best first: whether no earlier survivor is the same face."""
    rows, columns = (each.numpy() for each in find_pairs(boxes, boxes, are_one_face))
    rows, columns = rows[rows < columns], columns[rows < columns]
    order, alive = rows.argsort(), np.ones(len(boxes), bool)
    beaten, ends = columns[order], rows[order].searchsorted(np.arange(len(boxes) + 1)).tolist()
    for index in range(len(boxes)):
        if alive[index]:
            alive[beaten[ends[index] : ends[index + 1]]] = False
    return torch.from_numpy(alive)


def nms(boxes: Tensor) -> Tensor:
    """The indices of the `boxes`, which come best first, that survive non-maximum suppression."""
    waiting = torch.arange(len(boxes))
    kept = waiting[:0]
    # In blocks: the survivors so far remove most of each, which spares comparing those with each other.
    while len(waiting):
        size = _BLOCK + 4 * len(kept)
        block, waiting = waiting[:size], waiting[size:]
        if len(kept):
            block = block[find_pairs(boxes[block], boxes[kept], are_one_face)[0].bincount(minlength=len(block)) == 0]
        kept = torch.cat([kept, block[_survivors(boxes[block])]])
    return kept
