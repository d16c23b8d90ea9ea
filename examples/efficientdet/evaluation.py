"""Detecting, scoring with pycocotools, and drawing."""

import io
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from effdet import DetBenchPredict, EfficientDet
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader
from torchvision.ops import box_convert
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from torchvision.utils import draw_bounding_boxes

from .coco import Labels, Photo
from .data import EvaluationSet
from .model import Architecture

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


class Detection(NamedTuple):
    xywh: list[float]
    name: str
    score: float


def with_progress[T](batches: Iterable[T], title: str, accelerator: Accelerator) -> Iterable[T]:
    console = Console(stderr=True)
    is_shown = accelerator.is_main_process and console.is_terminal
    return track(batches, title, console=console, transient=True, disable=not is_shown)


@torch.no_grad()
def detect(
    detector: EfficientDet,
    architecture: Architecture,
    photos: list[Photo],
    accelerator: Accelerator,
    batch_size: int,
    workers: int,
) -> list[list[Detection]]:
    """Each photo's detections, in its own pixels. The processes share the work, and each gets the whole result."""
    bench = DetBenchPredict(detector).to(accelerator.device).eval()
    loader = DataLoader(EvaluationSet(photos, architecture.image_size), batch_size, num_workers=workers)
    found = []
    for images, originals in with_progress(accelerator.prepare_data_loader(loader), "detecting", accelerator):
        for rows in accelerator.gather_for_metrics(bench(images, originals)).tolist():
            found.append(
                [
                    Detection([left, top, right - left, bottom - top], architecture.classes[int(number) - 1], score)
                    for left, top, right, bottom, score, number in rows
                    if number > 0  # effdet pads with zeros.
                ]
            )
    return found


def coco_results(labels: Labels, found: list[list[Detection]]) -> list[dict[str, Any]]:
    """The detections in COCO's results format, under the ids of `labels`. Classes that it lacks are left out."""
    return [
        {"image_id": photo.id, "category_id": labels.category_ids[name], "bbox": xywh, "score": score}
        for photo, detections in zip(labels.photos, found, strict=True)
        for xywh, name, score in detections
        if name in labels.category_ids
    ]


def _index(per_photo: Sequence[Sequence[Any]], names: list[str]) -> COCO:
    """Boxes or detections under fresh ids: pycocotools scores wrongly if an annotation's id is 0 or repeated."""
    numbers = {name: number for number, name in enumerate(names)}
    rows = [(image, row) for image, rows in enumerate(per_photo) for row in rows if row.name in numbers]
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(len(per_photo))],
        "categories": [{"id": number} for number in numbers.values()],
        "annotations": [
            {"id": serial, "image_id": image, "category_id": numbers[row.name], "bbox": row.xywh}
            | (
                {"score": row.score, "area": row.xywh[2] * row.xywh[3]}
                if isinstance(row, Detection)
                else {"iscrowd": int(row.is_crowd), "area": row.area}
            )
            for serial, (image, row) in enumerate(rows, 1)
        ],
    }
    index.createIndex()
    return index


def score(labels: Labels, found: list[list[Detection]]) -> dict[str, float | None]:
    """COCO's twelve box metrics, from 0 to 1; None for a size that no object has."""
    names = list(labels.category_ids)
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(_index([photo.boxes for photo in labels.photos], names), _index(found, names), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return {name: float(value) if value >= 0 else None for name, value in zip(METRICS, scorer.stats, strict=True)}


def draw(photo: Photo, detections: list[Detection], threshold: float, path: Path) -> None:
    image = pil_to_tensor(photo.open())
    # The best comes first, and is drawn last so that no other label covers its own.
    if shown := [detection for detection in reversed(detections) if detection.score >= threshold]:
        boxes = box_convert(torch.tensor([detection.xywh for detection in shown]), "xywh", "xyxy")
        captions = [f"{detection.name} {detection.score:.2f}" for detection in shown]
        image = draw_bounding_boxes(image, boxes, captions, "yellow", width=2, label_colors="black", fill_labels=True)
    to_pil_image(image).save(path, quality=90)
