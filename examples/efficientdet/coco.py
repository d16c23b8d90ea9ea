"""Reading a COCO-format data set, with every check made before any work starts."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageOps

from . import InputError

MAX_JSON_BYTES = 4 * 2**30  # COCO's train2017 takes a ninth of this.
Id = int | float | str  # pandas writes 1 as 1.0.


class Box(NamedTuple):
    xywh: list[float]
    name: str
    area: float
    is_crowd: bool


@dataclass
class Photo:
    id: Id
    path: Path
    boxes: list[Box] = field(default_factory=list)

    def open(self) -> Image.Image:
        with _opened(self.path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")


@dataclass
class Labels:
    """A data set. A class is known by its name, since ids often differ between the files of one project."""

    file: Path
    photos: list[Photo]
    category_ids: dict[str, Id]

    def require_known(self, classes: Sequence[str]) -> None:
        if unknown := {box.name for photo in self.photos for box in photo.boxes} - set(classes):
            raise InputError(f"{self.file}: unknown categories {sorted(unknown)}; the model's are {list(classes)}")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def _check_header(photo: Photo, entry: dict[str, Any]) -> None:
    path = photo.path
    with _opened(path) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size, mode = image.size[::-1] if is_turned else image.size, image.mode
    if mode.startswith(("I", "F")):
        raise InputError(f"{path} has more than 8 bits per pixel and channel: convert it to 8")
    stated = (entry.get("width") or size[0], entry.get("height") or size[1])
    if stated != size:
        raise InputError(
            f"{path} is {size[0]} x {size[1]} pixels{' after its EXIF rotation' if is_turned else ''}, "
            f"but was labelled at {stated[0]!r} x {stated[1]!r}"
        )
    for box in photo.boxes:
        x, y, width, height = box.xywh
        if width and height and not (-width < x < size[0] and -height < y < size[1]):
            raise InputError(f"{path} is {size[0]} x {size[1]} pixels, and the bbox {box.xywh} lies wholly outside it")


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
    return Box(xywh, names[entry["category_id"]], area or xywh[2] * xywh[3], bool(is_crowd))


def _parse(file: Path, folder: Path, limit: int | None) -> Labels:
    if file.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_JSON_BYTES // 2**30} GiB")
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {error}") from error
    names = {key: entry["name"].strip() for key, entry in _by_id(document, "categories", name=str).items()}
    images = _by_id(document, "images", file_name=str)
    photos = {key: Photo(key, folder / entry["file_name"].replace("\\", "/")) for key, entry in images.items()}
    for position, entry in enumerate(_entries(document, "annotations", image_id=Id, category_id=Id, bbox=list)):
        if entry["image_id"] not in photos:
            raise InputError(f"annotations[{position}] has the unknown image_id {entry['image_id']!r}")
        photos[entry["image_id"]].boxes.append(_box(entry, names, f"annotations[{position}]"))

    chosen = list(photos.values())[:limit]
    if missing := [str(photo.path) for photo in chosen if not photo.path.is_file()]:
        raise InputError(
            f"{len(missing)} of {len(chosen)} images are missing (is the folder right?): {', '.join(missing[:5])}"
        )
    for photo in chosen:
        _check_header(photo, images[photo.id])
    if all(box.is_crowd or min(box.xywh[2:]) < 1 for photo in chosen for box in photo.boxes):
        raise InputError("it has no box of at least one pixel (a bbox is in pixels, not in fractions of the image)")
    return Labels(file, chosen, {name: key for key, name in names.items()})


def read_labels(data: Path, images: Path | None = None, limit: int | None = None) -> Labels:
    """Reads the first `limit` images of `data`: an annotation file, or a folder that holds exactly one.

    Image names are relative to `images`: by default the `images` folder beside the file, or else the file's own folder.
    """
    files = sorted(data.glob("[!.]*.[jJ][sS][oO][nN]")) if data.is_dir() else [data]
    if len(files) != 1:
        raise InputError(f"{data} holds {len(files)} JSON files: give the path of the annotation file itself")
    beside = files[0].parent / "images"
    try:
        return _parse(files[0], images or (beside if beside.is_dir() else beside.parent), limit)
    except InputError as error:
        raise InputError(f"{files[0]}: {error}") from error
