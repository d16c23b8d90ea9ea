"""The official WIDER FACE protocol."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from weaveface.errors import InputError
from weaveface.evaluation.detections import Detections, image_key, to_corners
from weaveface.evaluation.matching import Curve, Truth, judge, mat_file, nearest_faces
from weaveface.labels import read_labels

LEVELS = ("easy", "medium", "hard")
MIN_IOU = 0.5
THRESHOLDS = 1 - np.arange(1, 1001) / 1000


def _read_official(folder: Path) -> dict[str, Truth]:
    truth: dict[str, Truth] = {}
    for level in LEVELS:
        with mat_file(folder / f"wider_{level}_val.mat", "WIDER FACE ground truth") as mat:
            columns = (np.concatenate(mat[key][:, 0])[:, 0] for key in ("file_list", "face_bbx_list", "gt_list"))
            for (name,), boxes, counted in zip(*columns, strict=True):
                faces = truth.setdefault(str(name), Truth(to_corners(boxes.reshape(-1, 4).astype(float)), {}))
                faces.counted[level] = np.zeros(len(faces.boxes), bool)
                faces.counted[level][counted.ravel().astype(int) - 1] = True
    return truth


def _read_label_file(path: Path) -> dict[str, Truth]:
    truth = {}
    for image in read_labels(path):
        if (name := image_key(image.name)) in truth:
            raise InputError(image.heading.describe(f"a second image is called {name!r}: names must be unique"))
        boxes = image.points[:, :2].reshape(-1, 4).astype(float)
        truth[name] = Truth(boxes, {"all": (boxes[:, 2:] - boxes[:, :2]).min(1) > 0})
    return truth


def read_truth(path: Path) -> dict[str, Truth]:
    """From the folder of official `.mat` files, or from a label file, where every face counts."""
    return _read_official(path) if path.is_dir() else _read_label_file(path)


def curves(detections: Mapping[str, Detections], truth: Mapping[str, Truth]) -> dict[str, Curve]:
    """Scores are stretched to [0, 1] and cut at 1,000 thresholds. Images without faces are passed over."""
    every_score = np.concatenate([found.scores for found in detections.values()])
    low, high = (every_score.min(), every_score.max()) if len(every_score) else (0, 0)
    levels = next(iter(truth.values())).counted
    counts = {level: np.zeros((2, len(THRESHOLDS)), int) for level in levels}
    for name, found in detections.items():
        if not len(truth[name].boxes):
            continue
        ranking = np.argsort(-found.scores, kind="stable")
        first_threshold = np.searchsorted(-THRESHOLDS, (low - found.scores[ranking]) / (high - low or 1))
        nearest, iou = nearest_faces(found.boxes[ranking], truth[name].boxes, margin=-1)
        for level, counted in truth[name].counted.items():
            for count, chosen in zip(counts[level], judge(nearest, iou >= MIN_IOU, counted), strict=True):
                np.add.at(count, first_threshold[chosen], 1)
    return {
        level: Curve.from_counts(
            hits.cumsum(), proposals.cumsum(), _count_faces(truth, level), low + THRESHOLDS * (high - low)
        )
        for level, (hits, proposals) in counts.items()
    }


def _count_faces(truth: Mapping[str, Truth], level: str) -> int:
    return sum(int(faces.counted[level].sum()) for faces in truth.values())
