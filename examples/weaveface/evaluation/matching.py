"""What the protocols share: ground truth, overlap, claiming faces, and the area under a curve."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from weaveface.errors import InputError

_PAIRS_AT_ONCE = 2**20


class Truth(NamedTuple):
    """One image's `x1 y1 x2 y2` faces and, per difficulty level, which of them count. The rest are ignored."""

    boxes: np.ndarray
    counted: dict[str, np.ndarray]


class Point(NamedTuple):
    score: float
    precision: float
    recall: float


class Curve(NamedTuple):
    """Precision and recall as the score threshold falls, and the number of faces that recall is measured against."""

    recall: np.ndarray
    precision: np.ndarray
    faces: int
    scores: np.ndarray

    @classmethod
    def from_counts(cls, hits: np.ndarray, proposals: np.ndarray, faces: int, scores: np.ndarray) -> "Curve":
        reached = proposals > 0
        return cls(hits[reached] / max(faces, 1), hits[reached] / proposals[reached], faces, scores[reached])

    @property
    def best_f1(self) -> Point | None:
        """Where the harmonic mean of precision and recall is highest, if any face was found."""
        if not self.recall.any():
            return None
        best = np.argmax(self.precision * self.recall / (self.precision + self.recall).clip(1e-12))
        return Point(*(float(values[best]) for values in (self.scores, self.precision, self.recall)))

    @property
    def ap(self) -> float:
        """Average precision in percent, by the VOC 2010 rule. NaN where no face counts."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return 100 * float(np.diff(self.recall, prepend=0) @ envelope) if self.faces else float("nan")


class Score(NamedTuple):
    """A curve per difficulty level, the number of images scored, and how many of them a list did not name."""

    curves: dict[str, Curve]
    images: int
    unnamed: int


@contextmanager
def mat_file(path: Path, expected: str) -> Iterator[dict[str, Any]]:
    """A MATLAB file's variables. Any surprise in their layout becomes an error that says what was `expected`."""
    from scipy.io import loadmat  # Detection imports this package, and must not need SciPy.

    with path.open("rb") as file:
        try:
            yield loadmat(file)
        except Exception as error:
            raise InputError(f"{path} is not {expected} ({type(error).__name__}: {error})") from None


def _overlaps(boxes: np.ndarray, faces: np.ndarray, margin: float) -> np.ndarray:
    width, height = (
        np.minimum(boxes[:, None, axis + 2], faces[:, axis + 2]) - np.maximum(boxes[:, None, axis], faces[:, axis])
        for axis in (0, 1)
    )
    shared = np.where((width > margin) & (height > margin), (width + 1) * (height + 1), 0)
    box_areas, face_areas = ((each[:, 2:] - each[:, :2] + 1).clip(1).prod(1) for each in (boxes, faces))
    return shared / (box_areas[:, None] + face_areas - shared)


def nearest_faces(boxes: np.ndarray, faces: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the first face of highest IoU and that IoU.

    Sizes include both end pixels, and boxes intersect only if they overlap by more than `margin` both ways.
    """
    nearest, iou = np.zeros(len(boxes), int), np.zeros(len(boxes))
    if len(faces):
        step = max(1, _PAIRS_AT_ONCE // len(faces))
        for start in range(0, len(boxes), step):
            overlaps = _overlaps(boxes[start : start + step], faces, margin)
            nearest[start : start + step], iou[start : start + step] = overlaps.argmax(1), overlaps.max(1)
    return nearest, iou


def judge(nearest: np.ndarray, matched: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For detections by falling score: which are the first on a face that counts, and which are on no ignored face."""
    claims = np.flatnonzero(matched)
    hit, proposed = np.zeros_like(matched), np.ones_like(matched)
    hit[claims[np.unique(nearest[claims], return_index=True)[1]]] = True
    proposed[claims] = counted[nearest[claims]]
    return hit & proposed, proposed
