"""Anchor matching, hard-negative mining and the loss, for a whole batch and without reading a value on the host."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from weaveface.model.anchors import corners, encode_boxes, encode_landmarks, pairwise_iou
from weaveface.model.network import Predictions

POSITIVE_IOU = 0.35
BEST_ANCHOR_IOU = 0.2
NEGATIVES_PER_POSITIVE = 7
BOX_WEIGHT = 2.0
PAIRS_AT_ONCE = 2**24  # of a face and an anchor, at about 20 bytes each
TERMS = ("class", "box", "landmarks")


def strongest_claims(strengths: Tensor, places: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Scatters `[faces, n]` float32 strengths, none negative, to `places` along the first axis of `shape`.

    Gives the highest strength at each place, and the face that it came from.
    """
    # One maximum finds both: positive floats order as their bits do, with the face below them.
    faces = torch.arange(len(strengths), device=strengths.device)[:, None]
    claims = strengths.view(torch.int32).long().bitwise_left_shift_(32).add_(faces).view(-1, *shape[1:])
    best = claims.new_zeros(shape).scatter_reduce_(0, places.view_as(claims), claims, "amax")
    return (best >> 32).int().view(torch.float32), best & 0xFFFFFFFF


def match(boxes: Tensor, owners: Tensor, anchors: Tensor, images: int) -> Tensor:
    """`[images, anchors]`: the row of `boxes` that each anchor must predict, or -1 for background.

    The faces of all images lie in one list, so a crowd in one image costs the others nothing.
    """
    squares, step = corners(anchors[:, :2], anchors[:, 2:]), max(1, PAIRS_AT_ONCE // len(anchors))
    best, faces = anchors.new_zeros(images, len(anchors)), owners.new_zeros(())
    for first in range(0, len(boxes), step):
        iou = pairwise_iou(boxes[first : first + step], squares)
        best_iou, best_anchor = iou.max(1, keepdim=True)
        # Adding 1 makes a face's best anchor positive, and gives that face the first claim on it.
        iou.scatter_(1, best_anchor, best_iou + (best_iou >= BEST_ANCHOR_IOU))
        claims, claimants = strongest_claims(iou, owners[first : first + step, None].expand_as(iou), best.shape)
        best, faces = best.maximum(claims), torch.where(claims >= best, claimants + first, faces)
    return torch.where(best >= POSITIVE_IOU, faces, -1)


def _smooth_l1(predicted: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """Summed over the `counted` anchors. The targets of the others may be NaN."""
    return F.smooth_l1_loss(predicted, torch.where(counted[..., None], target, predicted.detach()), reduction="sum")


def detection_loss(
    predictions: Predictions,
    anchors: Tensor,
    faces: Tensor,
    owners: Tensor,
    total: Callable[[Tensor], Tensor] = lambda counts: counts,
) -> Tensor:
    """The three weighted `TERMS`, whose sum is the loss. `total` adds up counts over processes that share the batch."""
    boxes, logits, landmarks = (each.float() for each in predictions)
    matched = match(faces[:, :4], owners, anchors, len(boxes))
    positive = matched >= 0
    targets = F.embedding(matched + 1, F.pad(faces, (0, 0, 1, 0), value=torch.nan))
    has_landmarks = ~targets[..., 4].isnan()

    margin = logits[..., 1] - logits[..., 0]
    entropy = F.softplus(torch.where(positive, -margin, margin))
    hardest_first = entropy.masked_fill(positive, 0).sort(descending=True, stable=True).values
    quota = NEGATIVES_PER_POSITIVE * positive.sum(1, keepdim=True)
    mined = torch.arange(len(anchors), device=anchors.device) < quota

    sums = [
        (entropy * positive + hardest_first * mined).sum(),
        BOX_WEIGHT * _smooth_l1(boxes, encode_boxes(targets[..., :4], anchors), positive),
        _smooth_l1(landmarks, encode_landmarks(targets[..., 4:], anchors), has_landmarks),
    ]
    return torch.stack(sums) / total(torch.stack([positive, positive, has_landmarks]).sum((1, 2))).clamp(min=1)
