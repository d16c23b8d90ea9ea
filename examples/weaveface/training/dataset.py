"""Training images, checked against their labels."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

from weaveface.errors import InputError
from weaveface.images import read_ahead, read_image, read_size
from weaveface.labels import Labelled, image_folder, list_problems, read_labels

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
    if (stated := (image.size[0] or width, image.size[1] or height)) != (width, height):
        raise InputError(f"{path} is {width}x{height} when upright, but was labelled at {stated[0]!r}x{stated[1]!r}")
    low, high = image.points[:, 0], image.points[:, 1]
    empty = (high == low).any(1)
    faults = {
        "the box has a negative size or is under a pixel": (high - low < 0.99).any(1) & ~empty,
        f"the box lies outside its {width}x{height} image": ((low >= (width, height)) | (high <= 0)).any(1) & ~empty,
    }
    strays = {face: fault for fault, found in faults.items() for face in np.flatnonzero(found).tolist()}
    points = np.delete(image.points, [*strays, *np.flatnonzero(empty)], axis=0)
    return Example(path, width, height, points), [image.lines[face].describe(strays[face]) for face in sorted(strays)]


def read_examples(
    labels: Path, images: Path | None = None, classes: Collection[str] = ()
) -> tuple[list[Example], list[str]]:
    """The examples of a label file, and a line for each stray box that was left out.

    `images` is by default where the labels' format keeps them.
    """
    images = images or image_folder(labels)
    labelled = read_labels(labels, images, classes)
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
    eyes = np.concatenate([example.points[:, 3, 0] - example.points[:, 2, 0] for example in examples])
    if (eyes < 0).sum() > (eyes > 0).sum():
        raise InputError(f"{labels}: of the eyes and of the mouth's corners, the one on the image's left must be first")
    return examples, strays


def decoded[Pixels](
    examples: Sequence[Example], convert: Callable[[Image.Image], Pixels]
) -> Iterator[tuple[Example, Pixels]]:
    """Decodes and converts the images in threads. At the end, an error names all that are damaged."""
    damaged = []
    futures = read_ahead(lambda each: convert(read_image(each.path)), examples, psutil.cpu_count())
    for example, future in zip(examples, futures, strict=True):
        if isinstance(error := future.exception(), InputError):
            damaged.append(str(error))
        elif not damaged:
            yield example, future.result()
    if damaged:
        raise InputError(f"repair these images, or take them out of the labels:\n{list_problems(damaged)}")


def require_whole(examples: Sequence[Example]) -> None:
    """A file that was cut short has a sound header, so only decoding tells."""
    for _ in decoded(examples, lambda _: None):
        pass


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes with the labels, but not with where the data lies."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.path.stem.encode() + np.nan_to_num(example.points, nan=-1).astype("<f4").tobytes())
    return digest.hexdigest()[:16]
