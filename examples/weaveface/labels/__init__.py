"""Face labels, in the formats of RetinaFace, WIDER FACE, COCO and YOLO."""

from collections.abc import Collection
from pathlib import Path

from weaveface.errors import InputError
from weaveface.labels import coco, text, yolo
from weaveface.labels.labelled import FORMATS, Labelled, list_problems

__all__ = ["Labelled", "image_folder", "list_problems", "read_labels"]


def image_folder(labels: Path) -> Path:
    """Where the images of these labels are, by the custom of their format."""
    if labels.is_dir():
        return yolo.image_folder(labels)
    return coco.image_folder(labels) if labels.suffix.lower() == ".json" else labels.parent / "images"


def read_labels(path: Path, images: Path | None = None, classes: Collection[str] = ()) -> list[Labelled]:
    """Every labelled image. YOLO's labels need the folder of `images`; `classes` are those that are faces."""
    if path.is_dir():
        return yolo.read_faces(path, images or image_folder(path), classes)
    if path.suffix.lower() == ".json":
        return coco.read_faces(path, classes)
    if path.suffix.lower() in (".yaml", ".yml"):
        raise InputError(f"{path}: give the folder of its training labels instead; {FORMATS}")
    if classes:
        raise InputError(f"{path} has no classes to choose from")
    return text.read_faces(path)
