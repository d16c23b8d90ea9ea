"""The quick recipe's loss: each face takes the nearby anchors that predict it best, and a score learns its box's IoU.

The assignment follows SimOTA (Ge et al., 2021), and the box term is the distance IoU (Zheng et al., 2020).
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from weaveface.model.anchors import SIDES, decode_boxes, encode_landmarks
from weaveface.model.network import Predictions
from weaveface.training.loss import strongest_claims

SMALLEST_FACE = 5  # pixels; anything less counts as background
# Of a face to an anchor that may take it. With a higher limit, the coarsest level gets too few faces to learn from.
SIZE_RATIOS = (0.48, 1.4)
MOST_ANCHORS = 10  # of one face
CLASS_WEIGHT, BOX_WEIGHT, LANDMARK_WEIGHT = 0.6, 2.0, 0.05
LARGEST_CODE = 25  # keeps a wild prediction's exponential finite


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).relu().unbind(-1)
    return width * height


def paired_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """The IoU of each box with the one in its place."""
    (low, high), (other_low, other_high) = boxes.chunk(2, -1), others.chunk(2, -1)
    shared = _area(low.maximum(other_low), high.minimum(other_high))
    return shared / (_area(low, high) + _area(other_low, other_high) - shared).clamp(min=1e-6)


def centre_distance(boxes: Tensor, others: Tensor) -> Tensor:
    """Squared, over the squared diagonal of the box around both. torchvision's distance IoU would wait for a GPU."""
    (low, high), (other_low, other_high) = boxes.chunk(2, -1), others.chunk(2, -1)
    diagonal = (high.maximum(other_high) - low.minimum(other_low)).square().sum(-1)
    return ((low + high - other_low - other_high) / 2).square().sum(-1) / diagonal.clamp(min=1e-6)


def _decode(codes: Tensor, anchors: Tensor) -> Tensor:
    return decode_boxes(codes.clamp(-LARGEST_CODE, LARGEST_CODE), anchors)


def nearby_anchors(boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """`[faces, n]`: the anchors of the 3x3 cells around each face on every level, and whether each suits the face."""
    centres, extents = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    around = torch.cartesian_prod(*[torch.arange(-1, 2, device=boxes.device)] * 2)
    rows, suits, start = [], [], torch.zeros((), dtype=torch.long, device=boxes.device)
    for sides in SIDES:
        end = start + ((anchors[:, 2] >= sides[0]) & (anchors[:, 2] <= sides[-1])).sum()
        first, last = anchors[torch.stack([start, end - 1]), :2]
        stride, shape = 2 * first, ((first + last) / (2 * first)).round().long()
        cells = (centres / stride).long()[:, None] + around
        offsets = ((cells + 0.5) * stride - centres[:, None]).abs()
        near = ((cells >= 0) & (cells < shape) & (offsets < (extents[:, None] / 2).maximum(0.75 * stride))).all(-1)
        cells = cells.clamp(min=0).minimum(shape - 1)
        rows += [start + (cells[..., 1] * shape[0] + cells[..., 0]) * len(sides) + kind for kind in range(len(sides))]
        suits += [near] * len(sides)
        start = end
    candidates = torch.cat(rows, 1)
    sizes = extents.prod(1, keepdim=True).sqrt()
    ratios = sizes.clamp(SIDES[0][0] * 0.75, SIDES[-1][-1]) / anchors[candidates, 2]
    fitting = (ratios > SIZE_RATIOS[0]) & (ratios < SIZE_RATIOS[1]) & (extents.amax(1, keepdim=True) >= SMALLEST_FACE)
    return candidates, torch.cat(suits, 1) & fitting


@torch.no_grad()
def assign(codes: Tensor, margins: Tensor, anchors: Tensor, boxes: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """`[faces, MOST_ANCHORS]`: anchors, counted through the batch, and whether each must predict that face."""
    candidates, suits = nearby_anchors(boxes, anchors)
    places = owners[:, None] * len(anchors) + candidates
    predicted = _decode(codes.flatten(0, 1)[places.flatten()], anchors[candidates.flatten()])
    iou = paired_iou(predicted.view(*places.shape, 4), boxes[:, None]) * suits
    merit = (iou.pow(3) * margins.flatten()[places].sigmoid().sqrt()).clamp(min=1e-20) * suits
    quota = iou.topk(MOST_ANCHORS).values.sum(1, keepdim=True).round().clamp(min=1)
    merit, best = merit.topk(MOST_ANCHORS)
    merit, places = merit * (torch.arange(MOST_ANCHORS, device=boxes.device) < quota), places.gather(1, best)
    _, winners = strongest_claims(merit, places, (margins.numel(),))
    return places, (merit > 0) & (winners[places] == torch.arange(len(boxes), device=boxes.device)[:, None])


def adaptive_loss(
    predictions: Predictions,
    anchors: Tensor,
    faces: Tensor,
    owners: Tensor,
    total: Callable[[Tensor], Tensor] = lambda counts: counts,
) -> Tensor:
    """As `detection_loss`."""
    codes, logits, landmarks = (each.float() for each in predictions)
    margins = logits[..., 1] - logits[..., 0]
    places, positive = (each.flatten() for each in assign(codes, margins, anchors, faces[:, :4], owners))
    targets, own_anchors = faces.repeat_interleave(MOST_ANCHORS, dim=0), anchors[places % len(anchors)]
    boxes = _decode(codes.flatten(0, 1).index_select(0, places), own_anchors)
    iou = paired_iou(boxes, targets[:, :4])
    quality = torch.zeros_like(margins).flatten().scatter_add_(0, places, iou.detach() * positive).view_as(margins)

    has_landmarks = positive & ~targets[:, 4].isnan()
    wanted = encode_landmarks(targets[:, 4:].nan_to_num(), own_anchors)
    misses = landmarks.flatten(0, 1).index_select(0, places) - wanted
    sums = [
        CLASS_WEIGHT * F.binary_cross_entropy_with_logits(margins, quality, reduction="sum"),
        BOX_WEIGHT * ((1 - iou + centre_distance(boxes, targets[:, :4])) * positive).sum(),
        LANDMARK_WEIGHT * (misses.abs().sum(1) * has_landmarks).sum(),
    ]
    return torch.stack(sums) / total(torch.stack([positive, positive, has_landmarks]).sum(1)).clamp(min=1)
