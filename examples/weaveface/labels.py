"""Face labels, from RetinaFace's `label.txt` or WIDER FACE's `*_bbx_gt.txt`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weaveface.errors import InputError
from weaveface.files import Line, read_lines

LISTED_PROBLEMS = 20


class Labelled(NamedTuple):
    """One image's labels. `points` is `[faces, 7, 2]`: two box corners, then five landmarks or NaN."""

    name: str
    points: np.ndarray
    heading: Line
    lines: list[Line]


def list_problems(problems: Sequence[str]) -> str:
    more = [f"and {len(problems) - LISTED_PROBLEMS:,} more"] if len(problems) > LISTED_PROBLEMS else []
    return "\n".join([*problems[:LISTED_PROBLEMS], *more])


def _retinaface_entries(lines: list[Line]) -> Iterator[tuple[Line, list[Line]]]:
    starts = [index for index, line in enumerate(lines) if line.text.startswith("#")]
    for start, end in pairwise([*starts, len(lines)]):
        yield lines[start], lines[start + 1 : end]


def _official_entries(lines: list[Line]) -> Iterator[tuple[Line, list[Line]]]:
    at = 0
    while at < len(lines):
        if at + 1 == len(lines):
            raise lines[at].error("an image's path with the number of its faces on the next line")
        heading, count = lines[at], lines[at + 1].as_count()
        faces = lines[at + 2 : at + 2 + count]
        if len(faces) < count:
            raise InputError(lines[at + 1].describe(f"{count} faces are announced, but the file ends before them"))
        at += 2 + count
        if count == 0 and at < len(lines) and set(lines[at].text.split()) == {"0"}:
            at += 1
        yield heading, faces


def _parse_face(line: Line, retinaface: bool) -> list[float]:
    if retinaface:
        values = line.as_numbers((4, 19, 20), "'x y w h', alone or with five 'x y visibility' and a blur score")
    else:
        values = line.as_numbers((4, 10), "'x y w h', alone or with six attributes")[:4]
    x, y, width, height = values[:4]
    xs, ys, visibility = values[4:19:3], values[5:19:3], values[6:19:3]
    landmarks = list(zip(xs, ys, strict=True))
    if not landmarks or -1 in visibility or (-1, -1) in landmarks:
        landmarks = [(np.nan, np.nan)] * 5
    return [x, y, x + width, y + height, *(value for point in landmarks for value in point)]


def read_labels(path: Path) -> list[Labelled]:
    """Every image of a label file. All malformed lines are reported together."""
    lines = read_lines(path)
    if not lines:
        raise InputError(f"{path} is empty")
    retinaface = lines[0].text.startswith("#")
    images: dict[str, Labelled] = {}
    problems = []
    try:
        for heading, face_lines in (_retinaface_entries if retinaface else _official_entries)(lines):
            faces = []
            for line in face_lines:
                try:
                    faces.append(_parse_face(line, retinaface))
                except InputError as error:
                    problems.append(str(error))
            name = heading.text.removeprefix("#").strip().replace("\\", "/")
            if name in images:
                problems.append(heading.describe(f"{name} is already on line {images[name].heading.number}"))
            images[name] = Labelled(name, np.array(faces, np.float32).reshape(-1, 7, 2), heading, face_lines)
    except InputError as error:
        problems.append(str(error))
    if problems:
        raise InputError(list_problems(problems))
    return list(images.values())
