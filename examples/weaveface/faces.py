"""A set of detected faces, and the ways to thin it out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import nms

from weaveface.model.anchors import MIRRORED_LANDMARKS, pairwise_iou

MAX_FACES = 750
MERGE_IOU = 0.4
_BLOCK = 512


@dataclass(frozen=True, eq=False)
class Faces:
    """Faces in pixels from the top left. Indexing picks faces, as in `faces[faces.scores > 0.9]`.

    Attributes:
        boxes: `[N, 4]`, as `x1 y1 x2 y2`.
        scores: `[N]`, from 0 to 1.
        landmarks: `[N, 5, 2]`: eyes, nose and mouth corners, each pair with the one on the image's left first.
    """

    boxes: Tensor
    scores: Tensor
    landmarks: Tensor

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Tensor | slice | int) -> "Faces":
        return Faces(self.boxes[index], self.scores[index], self.landmarks[index])

    @property
    def sizes(self) -> Tensor:
        """`[N, 2]`: the width and height of each box."""
        return self.boxes[..., 2:] - self.boxes[..., :2]

    def cpu(self) -> "Faces":
        return Faces(self.boxes.cpu(), self.scores.cpu(), self.landmarks.cpu())

    def scaled(self, x: float, y: float) -> "Faces":
        factors = self.boxes.new_tensor([x, y, x, y])
        return Faces(self.boxes * factors, self.scores, self.landmarks * factors[:2])

    def mirrored(self, width: int) -> "Faces":
        """The same faces in the left-right mirror image."""
        boxes, landmarks = self.boxes[:, [2, 1, 0, 3]], self.landmarks[:, MIRRORED_LANDMARKS]
        boxes[:, ::2], landmarks[..., 0] = width - boxes[:, ::2], width - landmarks[..., 0]
        return Faces(boxes, self.scores, landmarks)

    def clipped(self, width: int, height: int) -> "Faces":
        """With the boxes cut to the image, less those that lie outside it."""
        boxes = self.boxes.clamp(min=0).minimum(self.boxes.new_tensor([width, height, width, height]))
        faces = Faces(boxes, self.scores, self.landmarks)
        return faces[(faces.sizes > 0).all(1)]


def suppress(faces: Faces, threshold: float) -> Faces:
    """The best `MAX_FACES` that score over `threshold` and survive non-maximum suppression, best first."""
    ranking = (faces.scores > threshold).nonzero()[:, 0]
    ranking = ranking[faces.scores[ranking].argsort(descending=True, stable=True)]
    # In blocks, best first: one vectorised test removes most of each, and the rest do not matter once enough survive.
    kept = ranking[:0]
    for block in ranking.split(_BLOCK):
        if len(kept):
            block = block[pairwise_iou(faces.boxes[kept], faces.boxes[block]).amax(0) <= MERGE_IOU]
        kept = torch.cat([kept, block[nms(faces.boxes[block], faces.scores[block], MERGE_IOU)]])
        if len(kept) >= MAX_FACES:
            break
    return faces[kept[:MAX_FACES]]


def _joined(views: Sequence[Faces]) -> Faces:
    return Faces(*(torch.cat([getattr(view, name) for view in views]) for name in ("boxes", "scores", "landmarks")))


def with_close_ups(faces: Faces, close_ups: Faces) -> Faces:
    """Both, less the faces centred in a surer close-up: at full size, an eye can pass for a face."""
    centres = (faces.boxes[:, None, :2] + faces.boxes[:, None, 2:]) / 2
    inside = ((centres > close_ups.boxes[:, :2]) & (centres < close_ups.boxes[:, 2:])).all(2)
    parts = (inside & (faces.scores[:, None] < close_ups.scores)).any(1)
    return suppress(_joined([faces[~parts], close_ups]), 0)


def vote(views: Sequence[Faces]) -> Faces:
    """Merges each surviving face with those that it suppresses: their score-weighted mean, at its own score."""
    faces = _joined(views)
    leaders = suppress(faces, 0)
    overlapping = pairwise_iou(leaders.boxes, faces.boxes) > MERGE_IOU
    weights = (overlapping & (overlapping.cumsum(0, dtype=torch.int16) == 1)) * faces.scores
    weights /= weights.sum(1, keepdim=True)
    return Faces(weights @ faces.boxes, leaders.scores, torch.tensordot(weights, faces.landmarks, 1))
