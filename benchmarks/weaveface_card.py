"""The figures of a model card, and training labels with background photos and a held-out part."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image

from weaveface import Detector
from weaveface.evaluation import wider
from weaveface.evaluation.detections import Detections
from weaveface.evaluation.matching import Truth, nearest_faces
from weaveface.images import read_image
from weaveface.settings import BENCHMARK_THRESHOLD, DEFAULT_THRESHOLD
from weaveface.training.dataset import Example, read_examples
from weaveface.training.validation import Validation

HELD_OUT_FACES, HELD_OUT_BACKGROUNDS = 40, 10  # one image in so many
BACKGROUND_SIDE = 448
HEIGHTS = (0, 10, 16, 32, 64, 128, 256, 512, np.inf)
SMALLEST_WITH_LANDMARKS = 32
# Model-labelled, from thumbnails: the ImageNet classes whose sample photo may show a person's face.
WITH_PEOPLE = """
    4 147 148 158 163 183 199 203 204 217 229 240 243 255 257 266 344 354 389 391 394 395 399 400 411 416 422 430
    432 433 439 444 445 450 452 456 457 459 461 470 472 476 477 490 499 501 509 515 516 518 522 523 524 527 537 543
    552 556 558 560 561 566 568 569 571 573 575 576 578 582 585 587 594 601 602 603 611 612 614 615 617 620 625 633
    639 641 642 643 644 645 652 655 667 670 671 690 691 693 697 699 700 702 713 715 732 736 739 743 746 754 762 775
    776 791 792 793 795 797 799 801 802 819 820 830 839 841 842 853 854 856 862 865 870 871 872 873 875 876 880 882
    886 887 890 891 899 903 906 913 916 917 921 922 936 977 981 982 983
"""

app = typer.Typer()


def backgrounds(imagenet: Path, held_out: bool) -> list[Path]:
    people, photos = set(map(int, WITH_PEOPLE.split())), enumerate(sorted(imagenet.glob("*.JPEG")))
    return [path for index, path in photos if index not in people and (index % HELD_OUT_BACKGROUNDS == 0) == held_out]


@app.command()
def labels(retinaface: Path, imagenet: Path, out: Path) -> None:
    """Writes train.txt, with reduced background photos beside it, and held-out.txt into the new folder `out`."""
    out.mkdir(parents=True)
    images = (retinaface.parent / "images").resolve()
    entries = [f"# {images}/{entry.strip()}\n" for entry in retinaface.read_text().split("#")[1:]]
    (out / "held-out.txt").write_text("".join(entries[::HELD_OUT_FACES]))
    del entries[::HELD_OUT_FACES]
    (out / "images").mkdir()
    for path in backgrounds(imagenet, held_out=False):
        (photo := read_image(path)).thumbnail((BACKGROUND_SIDE, BACKGROUND_SIDE))
        photo.save(out / "images" / f"{path.stem}.jpg", quality=75)
        entries.append(f"# {path.stem}.jpg\n")
    (out / "train.txt").write_text("".join(entries))


def recall_by_height(detections: dict[str, Detections], truth: dict[str, Truth]) -> list[float]:
    heights, found = [], []
    for name, (boxes, scores, _) in detections.items():
        faces = truth[name].boxes
        heights.append(faces[:, 3] - faces[:, 1])
        found.append(nearest_faces(faces, boxes[scores > DEFAULT_THRESHOLD], -1)[1] >= wider.MIN_IOU)
    bins, hits = np.digitize(np.concatenate(heights), HEIGHTS[1:]), np.concatenate(found)
    return (np.bincount(bins, hits) / np.bincount(bins)).round(2).tolist()


@app.command()
def accuracy(weights: str, images: Path, ground_truth: Path, every: int = 1, multi_scale: bool = False) -> None:
    """AP, precision and recall in one pass, on one in `every` of WIDER FACE's validation images."""
    validation = Validation(images, ground_truth, every)
    detections = validation.detect(Detector(weights, BENCHMARK_THRESHOLD, multi_scale, close_ups=False))
    for level, curve in wider.curves(detections, validation.truth).items():
        points = {each: np.abs(curve.scores - each).argmin() for each in (0.3, 0.4, 0.5, 0.6)}
        cells = [f"{each}: {curve.precision[at]:.2f} / {curve.recall[at]:.2f}" for each, at in points.items()]
        print(f"{level}: AP {curve.ap:.2f}; precision / recall at {', '.join(cells)}")
    print(f"found, by the heights {HEIGHTS}: {recall_by_height(detections, validation.truth)}")


def landmark_errors(detector: Detector, examples: Sequence[Example], quarter_turns: int) -> np.ndarray:
    """Of each face with landmarks, the mean distance over the root of its box's area, or NaN if it is not found."""
    errors = []
    for path, width, height, points in examples:
        points = points[np.isfinite(points[:, 2, 0]) & (points[:, 1, 1] - points[:, 0, 1] >= SMALLEST_WITH_LANDMARKS)]
        image = read_image(path)
        for _ in range(quarter_turns):
            image = image.transpose(Image.Transpose.ROTATE_90)
            points, width, height = np.stack([points[..., 1], width - points[..., 0]], -1), height, width
        boxes, faces = np.sort(points[:, :2], axis=1), detector(image)
        nearest, iou = nearest_faces(boxes.reshape(-1, 4), faces.boxes.numpy(), -1)
        landmarks = torch.cat([faces.landmarks, torch.zeros(1, 5, 2)]).numpy()[nearest]
        distances = np.linalg.norm(landmarks - points[:, 2:], axis=2).mean(1)
        errors.append(np.where(iou >= wider.MIN_IOU, distances / np.sqrt((boxes[:, 1] - boxes[:, 0]).prod(1)), np.nan))
    return np.concatenate(errors)


@app.command()
def failures(weights: str, held_out: Path, imagenet: Path) -> None:
    """The landmarks of upright and turned faces, and false faces, in photos that were held out."""
    detector, (examples, _) = Detector(weights), read_examples(held_out)
    for turns in range(3):
        errors = landmark_errors(detector, examples, turns)
        found = f"{np.isfinite(errors).sum()} of {len(errors)} found"
        print(f"turned by {90 * turns}: {found}, landmark error {np.nanmean(errors):.2%}")
    counts = [len(detector(path)) for path in backgrounds(imagenet, held_out=True)]
    print(f"{sum(counts)} false faces in {len(counts)} photos without people")


if __name__ == "__main__":
    app()
