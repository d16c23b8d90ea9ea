"""Landmarks for faces that were labelled with a box alone, from the network that a run starts with.

Nothing else would hold its landmarks in place while the features under them change.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from weaveface.model.network import Candidates, WeaveFace
from weaveface.training.adaptive_loss import paired_iou
from weaveface.training.dataset import Example, decoded

SIDE, FACE = 160, 64  # pixels of a face's crop, and of the face in it
SMALLEST_FACE = 16
LEAST_IOU, LEAST_SCORE = 0.5, 0.3  # of a prediction whose landmarks are trusted
CROPS_AT_ONCE = 32


def landmark_share(examples: Sequence[Example]) -> float:
    return float(np.isfinite(np.concatenate([example.points[:, 2, 0] for example in examples])).mean())


@torch.no_grad()
def _predict(candidates: Candidates, image: Image.Image, boxes: np.ndarray) -> np.ndarray:
    """`[faces, 5, 2]` for `[faces, 2, 2]` boxes, with NaN where the network sees no face."""
    sides = ((boxes[:, 1] - boxes[:, 0]).max(1, keepdims=True) * SIDE / FACE).round()
    corners = (boxes.mean(1) - sides / 2).round()
    regions = np.hstack([corners, corners + sides]).tolist()
    crops = np.array([image.crop(region).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for region in regions])
    device = next(candidates.parameters()).device
    found, scores, landmarks = (each.cpu() for each in candidates(torch.from_numpy(crops).to(device)))
    corners, zooms = corners[:, None], SIDE / sides[:, None]
    wanted = torch.from_numpy((boxes - corners) * zooms).view(-1, 1, 4)
    score, best = (scores * (paired_iou(found, wanted) >= LEAST_IOU)).max(1)
    landmarks = landmarks[torch.arange(len(best)), best].masked_fill(score[:, None, None] < LEAST_SCORE, torch.nan)
    return landmarks.numpy() / zooms + corners


def with_predicted_landmarks(examples: Sequence[Example], network: WeaveFace) -> list[Example]:
    """Adds those of `network`, which is in eval mode, to the faces that have none."""
    candidates, completed = Candidates(network), []
    for example, image in decoded(examples, lambda image: image):
        points = example.points.copy()
        bare = np.flatnonzero(np.isnan(points[:, 2, 0]) & ((points[:, 1] - points[:, 0]).max(1) >= SMALLEST_FACE))
        for start in range(0, len(bare), CROPS_AT_ONCE):
            faces = bare[start : start + CROPS_AT_ONCE]
            points[faces, 2:] = _predict(candidates, image, points[faces, :2])
        completed.append(example._replace(points=points))
    return completed
