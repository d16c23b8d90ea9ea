"""A set of detected faces, and the ways to thin it out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from weaveface.crops import FIVE_POINTS, crop_to_match
from weaveface.errors import InputError
from weaveface.images import ImageSource, read_image
from weaveface.model.anchors import MIRRORED_LANDMARKS, corners
from weaveface.overlaps import are_centred_in, are_one_face, find_pairs, nms
from weaveface.settings import require_range


@dataclass(frozen=True, eq=False)
class Faces:
    """Faces in pixels from the top left. Indexing picks faces, as in `faces[faces.scores > 0.9]`.

    Attributes:
        boxes: `[N, 4]`, as `x1 y1 x2 y2`.
        scores: `[N]`, from 0 to 1.
        landmarks: `[N, 5, 2]`: eyes, nose and mouth corners, each pair with the one on the image's left first.
            `[N, 0, 2]` from a network that was trained without landmarks.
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

    @property
    def centres(self) -> Tensor:
        return (self.boxes[..., :2] + self.boxes[..., 2:]) / 2

    @property
    def has_landmarks(self) -> bool:
        return self.landmarks.shape[-2] > 0

    def crops(self, image: ImageSource, size: int = 112, aligned: bool = True, bgr: bool = False) -> list[Image.Image]:
        """A square RGB picture of each face, from the image in which they were found. What lies outside it is black.

        Args:
            size: The side of a crop.
            aligned: Turn, scale and move each face so that its landmarks are nearest to where ArcFace has them.
                Otherwise a crop is the smallest square around the box.
            bgr: An array or tensor is in OpenCV's order of channels.
        """
        require_range("size", size, 1, 4096)
        if aligned and not self.has_landmarks:
            raise InputError("these faces have no landmarks to align: pass aligned=False")
        if aligned:
            points, places = self.landmarks, FIVE_POINTS
        else:
            points, places = corners(self.centres, self.sizes.amax(-1, keepdim=True)), ((0, 0), (1, 1))
        picture = read_image(image, bgr)
        return [crop_to_match(picture, each, places, size) for each in points.reshape(-1, len(places), 2).tolist()]

    def cpu(self) -> "Faces":
        return Faces(self.boxes.cpu(), self.scores.cpu(), self.landmarks.cpu())

    def scaled(self, x: float, y: float) -> "Faces":
        factors = self.boxes.new_tensor([x, y, x, y])
        return Faces(self.boxes * factors, self.scores, self.landmarks * factors[:2])

    def moved(self, x: float, y: float) -> "Faces":
        shifts = self.boxes.new_tensor([x, y, x, y])
        return Faces(self.boxes + shifts, self.scores, self.landmarks + shifts[:2])

    def mirrored(self, width: int) -> "Faces":
        """The same faces in the left-right mirror image."""
        boxes, landmarks = (
            self.boxes[:, [2, 1, 0, 3]],
            self.landmarks[:, MIRRORED_LANDMARKS if self.has_landmarks else []],
        )
        boxes[:, ::2], landmarks[..., 0] = width - boxes[:, ::2], width - landmarks[..., 0]
        return Faces(boxes, self.scores, landmarks)

    def clipped(self, width: int, height: int) -> "Faces":
        """With the boxes cut to the image, less those that lie outside it."""
        boxes = self.boxes.clamp(min=0).minimum(self.boxes.new_tensor([width, height, width, height]))
        faces = Faces(boxes, self.scores, self.landmarks)
        return faces[(faces.sizes > 0).all(1)]


def joined(groups: Sequence[Faces]) -> Faces:
    return Faces(*(torch.cat([getattr(each, name) for each in groups]) for name in ("boxes", "scores", "landmarks")))


def suppress(faces: Faces, threshold: float) -> Faces:
    """All that score over `threshold` and survive non-maximum suppression, best first."""
    ranking = (faces.scores > threshold).nonzero()[:, 0]
    ranking = ranking[faces.boxes[ranking].isfinite().all(1)]
    ranking = ranking[faces.scores[ranking].argsort(descending=True, stable=True)]
    return faces[ranking[nms(faces.boxes[ranking])]]


def with_close_ups(faces: Faces, close_ups: Faces) -> Faces:
    """Both, less the faces centred in a surer close-up: at full size, an eye can pass for a face."""
    inner, outer = find_pairs(faces.boxes, close_ups.boxes, are_centred_in)
    is_whole = torch.ones(len(faces), dtype=torch.bool)
    is_whole[inner[faces.scores[inner] < close_ups.scores[outer]]] = False
    return suppress(joined([faces[is_whole], close_ups]), 0)


def vote(views: Sequence[Faces]) -> Faces:
    """Merges each surviving face with those that it suppresses: their score-weighted mean, at its own score."""
    faces = joined(views)
    leaders = suppress(faces, 0)
    voters, choices = find_pairs(faces.boxes, leaders.boxes, are_one_face)
    best = choices.new_full([len(faces)], len(leaders)).scatter_reduce_(0, voters, choices, "amin")
    faces, best = faces[best < len(leaders)], best[best < len(leaders)]  # A box without area overlaps nothing.
    weights = faces.scores / torch.zeros_like(leaders.scores).index_add_(0, best, faces.scores)[best]
    boxes = torch.zeros_like(leaders.boxes).index_add_(0, best, weights[:, None] * faces.boxes)
    landmarks = torch.zeros_like(leaders.landmarks).index_add_(0, best, weights[:, None, None] * faces.landmarks)
    return Faces(boxes, leaders.scores, landmarks)
