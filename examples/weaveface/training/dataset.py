"""Training images, checked against their labels."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weaveface.errors import InputError
from weaveface.images import read_size
from weaveface.labels import Labelled, list_problems, read_labels

# The published labels have a few stray boxes. More than this means the wrong images or coordinates.
MAX_STRAY_SHARE = 0.01


class Example(NamedTuple):
    """An image file with the `[faces, 7, 2]` points of its usable faces."""

    path: Path
    width: int
    height: int
    points: np.ndarray


def _example(image: Labelled, path: Path) -> tuple[Example, list[str]]:
    """Drops empty boxes, which mark images without faces, and drops and describes stray ones."""
    width, height = read_size(path)
    low, high = image.points[:, 0], image.points[:, 1]
    empty = (high == low).any(1)
    faults = {
        "the box has a negative size or is under a pixel": (high - low < 0.99).any(1) & ~empty,
        f"the box lies outside its {width}x{height} image": ((low >= (width, height)) | (high <= 0)).any(1) & ~empty,
    }
    strays = {face: fault for fault, found in faults.items() for face in np.flatnonzero(found)}
    points = np.delete(image.points, [*strays, *np.flatnonzero(empty)], axis=0)
    return Example(path, width, height, points), [image.lines[face].describe(strays[face]) for face in sorted(strays)]


def read_examples(labels: Path, images: Path | None = None) -> tuple[list[Example], list[str]]:
    """The examples of a label file, and a line for each stray box that was left out.

    `images` is by default the folder of that name beside the label file.
    """
    images = images or labels.parent / "images"
    labelled = read_labels(labels)
    if not images.is_dir():
        raise InputError(f"{images} is not a folder: say where the images of {labels} are")
    examples, unreadable, strays = [], [], []
    for image in labelled:
        try:
            example, dropped = _example(image, images / image.name)
        except InputError as error:
            unreadable.append(image.heading.describe(str(error)))
        else:
            examples.append(example)
            strays += dropped
    faces = sum(len(example.points) for example in examples)
    if unreadable or len(strays) > MAX_STRAY_SHARE * faces:
        raise InputError(list_problems(unreadable + strays))
    if not faces:
        raise InputError(f"{labels} has no face to learn from")
    return examples, strays


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes with the labels, but not with where the data lies."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.path.stem.encode() + np.nan_to_num(example.points, nan=-1).astype("<f4").tobytes())
    return digest.hexdigest()[:16]
