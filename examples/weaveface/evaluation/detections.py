"""The benchmarks' detection files."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weaveface.errors import InputError
from weaveface.files import Line, parse_table, read_lines
from weaveface.images import SUFFIXES


class Detections(NamedTuple):
    """One image's `x1 y1 x2 y2` boxes and scores. `order` is each one's place in its file, which breaks ties."""

    boxes: np.ndarray
    scores: np.ndarray
    order: np.ndarray


def image_key(name: str) -> str:
    """What pairs detections with ground truth: an image's name without folders or suffix."""
    path = Path(name)
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


def to_corners(boxes: np.ndarray) -> np.ndarray:
    """`x y w h` to `x1 y1 x2 y2`."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]])


def format_wider_file(name: str, boxes: np.ndarray, scores: np.ndarray) -> str:
    rows = [
        f"{x1:.2f} {y1:.2f} {x2 - x1:.2f} {y2 - y1:.2f} {score:.6f}"
        for (x1, y1, x2, y2), score in zip(boxes.tolist(), scores.tolist(), strict=True)
    ]
    return "\n".join([" ".join(name.split()), str(len(rows)), *rows, ""])


def _checked(boxes: np.ndarray, scores: np.ndarray, lines: list[Line]) -> Detections:
    if (inverted := (boxes[:, 2:] < boxes[:, :2]).any(1)).any():
        raise lines[inverted.argmax()].error("a box whose width and height are not negative")
    return Detections(boxes, scores, np.array([line.number for line in lines], dtype=int))


def _read_wider_file(path: Path) -> Detections:
    lines = read_lines(path)
    if len(lines) < 2:
        raise InputError(f"{path}: expected the image's name, then the number of detections")
    count, rows = lines[1].as_count(), lines[2:]
    if count != len(rows):
        raise InputError(lines[1].describe(f"{count} detections are announced, but {len(rows)} lines follow"))
    table = parse_table(rows, "x y w h score")
    return _checked(to_corners(table), table[:, 4], rows)


def _read_folder(folder: Path) -> dict[str, Detections]:
    paths: dict[str, Path] = {}
    for path in sorted(folder.rglob("*.[tT][xX][tT]")):
        if not path.name.startswith(".") and paths.setdefault(image_key(path.stem), path) != path:
            raise InputError(f"{path} and {paths[image_key(path.stem)]} are for the same image")
    return {name: _read_wider_file(path) for name, path in paths.items()}


def _read_list(path: Path) -> dict[str, Detections]:
    images: dict[str, list[Line]] = defaultdict(list)
    for line in read_lines(path):
        name, *numbers = line.text.rsplit(maxsplit=5)
        if len(numbers) != 5:
            raise line.error("'name score x1 y1 x2 y2'")
        images[image_key(name)].append(line._replace(text=" ".join(numbers)))
    tables = {name: parse_table(lines, "score x1 y1 x2 y2") for name, lines in images.items()}
    return {name: _checked(table[:, 1:], table[:, 0], images[name]) for name, table in tables.items()}


def read_detections(path: Path) -> dict[str, Detections]:
    """From a folder with a file per image, or from one file with `name score x1 y1 x2 y2` on each line."""
    detections = _read_folder(path) if path.is_dir() else _read_list(path)
    if not detections:
        raise InputError(f"{path} holds no detections")
    return detections
