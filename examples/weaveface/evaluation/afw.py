"""The protocol of AFW and PASCAL Faces (Mathias et al., ECCV 2014), which first fits the boxes to the labels' style."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from weaveface.evaluation.detections import Detections, image_key
from weaveface.evaluation.matching import Curve, Truth, judge, mat_file, nearest_faces

MIN_IOU = 0.5
MIN_FACE = 30
MIN_DETECTION = 21
ROUNDS = 5


def read_truth(path: Path) -> dict[str, Truth]:
    truth = {}
    with mat_file(path, "an AFW or PASCAL Faces annotation file; for WIDER FACE, give the folder") as mat:
        for record in mat["Annotations"].ravel():
            # Reversed, because this protocol gives a tie to the last face.
            objects = record["objects"].reshape(-1, 6)[::-1].astype(float)
            counted = (objects[:, 5] != 1) & (objects[:, 2:4] - objects[:, :2] >= MIN_FACE).all(1)
            truth[image_key(str(record["imgname"][0]))] = Truth(objects[:, :4], {"all": counted})
    return truth


def _centres_and_sizes(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]


def _refine(boxes: np.ndarray, hit: np.ndarray, hit_faces: np.ndarray) -> np.ndarray:
    """Moves and scales all boxes by the mean error of those that hit a face."""
    centres, sizes = _centres_and_sizes(boxes)
    face_centres, face_sizes = _centres_and_sizes(hit_faces)
    centres = centres + sizes * ((face_centres - centres[hit]) / sizes[hit]).mean(0)
    sizes = sizes * (face_sizes / sizes[hit]).mean(0)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def curves(detections: Mapping[str, Detections], truth: Mapping[str, Truth], rounds: int = ROUNDS) -> dict[str, Curve]:
    """The curve of the last of `rounds` matchings, with the boxes refined after each."""
    found = [detections.get(name, Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0))) for name in truth]
    boxes, scores, order = (np.concatenate(column) for column in zip(*found, strict=True))
    image = np.repeat(np.arange(len(found)), [len(each.scores) for each in found])
    ranking = np.lexsort((order, -scores))
    ranking = ranking[(_centres_and_sizes(boxes)[1][ranking] > MIN_DETECTION).any(1)]
    boxes, image = boxes[ranking], image[ranking]
    rows_by_image = np.split(np.argsort(image), np.bincount(image, minlength=len(found)).cumsum()[:-1])

    faces = np.concatenate([each.boxes for each in truth.values()])
    counted = np.concatenate([each.counted["all"] for each in truth.values()])
    starts = np.cumsum([0, *(len(each.boxes) for each in truth.values())])
    nearest, iou = np.zeros(len(boxes), int), np.zeros(len(boxes))
    for _ in range(rounds):
        for rows, start, end in zip(rows_by_image, starts[:-1], starts[1:], strict=True):
            nearest[rows], iou[rows] = nearest_faces(boxes[rows], faces[start:end], margin=0)
            nearest[rows] += start
        hit, proposed = judge(nearest, iou > MIN_IOU, counted)
        if hit.any():
            boxes = _refine(boxes, hit, faces[nearest[hit]])
    return {"all": Curve.from_counts(hit.cumsum(), proposed.cumsum(), int(counted.sum()), scores[ranking])}
