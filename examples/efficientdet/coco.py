"""Reading a COCO-format data set, with every check made before any work starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from weaveface.labels.coco import Box, Id, image_folder, read_annotations

from . import InputError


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


def _check_header(photo: Photo, labelled_size: tuple[Any, Any]) -> None:
    path = photo.path
    with _opened(path) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size, mode = image.size[::-1] if is_turned else image.size, image.mode
    if mode.startswith(("I", "F")):
        raise InputError(f"{path} has more than 8 bits per pixel and channel: convert it to 8")
    stated = (labelled_size[0] or size[0], labelled_size[1] or size[1])
    if stated != size:
        raise InputError(
            f"{path} is {size[0]} x {size[1]} pixels{' after its EXIF rotation' if is_turned else ''}, "
            f"but was labelled at {stated[0]!r} x {stated[1]!r}"
        )
    for box in photo.boxes:
        x, y, width, height = box.xywh
        if width and height and not (-width < x < size[0] and -height < y < size[1]):
            raise InputError(f"{path} is {size[0]} x {size[1]} pixels, and the bbox {box.xywh} lies wholly outside it")


def _parse(file: Path, folder: Path, limit: int | None) -> Labels:
    images, category_ids = read_annotations(file)
    chosen = [Photo(image.id, folder / image.name, image.boxes) for image in images[:limit]]
    if missing := [str(photo.path) for photo in chosen if not photo.path.is_file()]:
        raise InputError(
            f"{len(missing)} of {len(chosen)} images are missing (is the folder right?): {', '.join(missing[:5])}"
        )
    for photo, image in zip(chosen, images, strict=False):
        _check_header(photo, image.size)
    if all(box.is_crowd or min(box.xywh[2:]) < 1 for photo in chosen for box in photo.boxes):
        raise InputError("it has no box of at least one pixel (a bbox is in pixels, not in fractions of the image)")
    return Labels(file, chosen, category_ids)


def read_labels(data: Path, images: Path | None = None, limit: int | None = None) -> Labels:
    """Reads the first `limit` images of `data`: an annotation file, or a folder that holds exactly one.

    Image names are relative to `images`: by default the `images` folder beside the file, or else the file's own folder.
    """
    files = sorted(data.glob("[!.]*.[jJ][sS][oO][nN]")) if data.is_dir() else [data]
    if len(files) != 1:
        raise InputError(f"{data} holds {len(files)} JSON files: give the path of the annotation file itself")
    try:
        return _parse(files[0], images or image_folder(files[0]), limit)
    except ValueError as error:  # Either example's InputError.
        raise InputError(f"{files[0]}: {error}") from error
