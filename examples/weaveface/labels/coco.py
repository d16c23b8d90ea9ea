"""COCO's annotation files, for both examples."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from weaveface.errors import InputError
from weaveface.labels.labelled import FORMATS, Entry, Labelled, as_points, face_classes, face_points

MAX_JSON_BYTES = 4 * 2**30  # COCO's train2017 takes a ninth of this.
Id = int | float | str  # pandas writes 1 as 1.0.


class Box(NamedTuple):
    xywh: list[float]
    name: str
    area: float
    is_crowd: bool
    keypoints: Any = None  # As the file has them, unchecked.


class Annotated(NamedTuple):
    id: Id
    name: str
    size: tuple[Any, Any]  # The width and height that the file states, or None.
    boxes: list[Box]


def _entries(document: Any, section: str, **kinds: Any) -> list[dict[str, Any]]:
    """The objects of one section, each checked to hold the given keys with values of the given types."""
    entries = document.get(section) if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise InputError(f"it has no '{section}' list, so it is not a COCO annotation file")
    for position, entry in enumerate(entries):
        for key, kind in kinds.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(key), kind):
                raise InputError(f"{section}[{position}] has no valid '{key}': {str(entry)[:200]}")
    return entries


def _by_id(document: Any, section: str, **kinds: Any) -> dict[Id, dict[str, Any]]:
    found: dict[Id, dict[str, Any]] = {}
    for entry in _entries(document, section, id=Id, **kinds):
        if found.setdefault(entry["id"], entry) != entry:
            raise InputError(f"two {section} have the id {entry['id']!r}")
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and -math.inf < value < math.inf


def _box(entry: dict[str, Any], names: dict[Id, str], where: str) -> Box:
    if entry["category_id"] not in names:
        raise InputError(f"{where} has the unknown category_id {entry['category_id']!r}")
    xywh, area, is_crowd = entry["bbox"], entry.get("area"), entry.get("iscrowd") or 0
    if len(xywh) != 4 or not all(map(_is_number, xywh)) or min(xywh[2:]) < 0:
        raise InputError(f"{where} has the bbox {xywh}: expected the numbers x, y, width >= 0, height >= 0")
    if is_crowd not in (0, 1) or (area and not _is_number(area)):
        raise InputError(f"{where} has iscrowd {is_crowd!r} and area {area!r}: expected 0 or 1, and a number")
    return Box(xywh, names[entry["category_id"]], area or xywh[2] * xywh[3], bool(is_crowd), entry.get("keypoints"))


def image_folder(file: Path) -> Path:
    """The `images` folder beside the file, or else the file's own."""
    beside = file.parent / "images"
    return beside if beside.is_dir() else file.parent


def read_annotations(file: Path) -> tuple[list[Annotated], dict[str, Id]]:
    """The images, and the id of each category's name. The caller names the file in an error."""
    if file.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_JSON_BYTES // 2**30} GiB")
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {error}") from error
    names = {key: entry["name"].strip() for key, entry in _by_id(document, "categories", name=str).items()}
    images = {
        key: Annotated(key, entry["file_name"].replace("\\", "/"), (entry.get("width"), entry.get("height")), [])
        for key, entry in _by_id(document, "images", file_name=str).items()
    }
    for position, entry in enumerate(_entries(document, "annotations", image_id=Id, category_id=Id, bbox=list)):
        if entry["image_id"] not in images:
            raise InputError(f"annotations[{position}] has the unknown image_id {entry['image_id']!r}")
        images[entry["image_id"]].boxes.append(_box(entry, names, f"annotations[{position}]"))
    return list(images.values()), {name: key for key, name in names.items()}


def _face(box: Box, source: Entry) -> list[float]:
    marks = box.keypoints or []
    if not isinstance(marks, list) or len(marks) not in (0, 15) or not all(map(_is_number, marks)):
        raise InputError(source.describe("a face's keypoints must be five 'x y visibility', or none"))
    return face_points(box.xywh, marks)


def read_faces(file: Path, classes: Collection[str]) -> list[Labelled]:
    """A box around a crowd is no face."""
    try:
        images, _ = read_annotations(file)
    except InputError as error:
        raise InputError(f"{file}: {error}; {FORMATS}") from None
    chosen = face_classes(file, {box.name for image in images for box in image.boxes}, classes)
    labelled = []
    for image in images:
        boxes = [box for box in image.boxes if box.name in chosen and not box.is_crowd]
        sources = [Entry(f"{file}: the bbox {box.xywh} of {image.name}") for box in boxes]
        points = as_points(list(map(_face, boxes, sources)))
        labelled.append(Labelled(image.name, points, Entry(f"{file}: image {image.id!r}"), sources, image.size))
    return labelled
