"""RetinaFace's `label.txt` and WIDER FACE's `*_bbx_gt.txt`."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from weaveface.errors import InputError
from weaveface.files import Line, read_lines
from weaveface.labels.labelled import FORMATS, Labelled, as_points, face_points, list_problems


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
    return face_points(values[:4], values[4:19], unlabelled=-1)


def read_faces(path: Path) -> list[Labelled]:
    """Every image of a label file. All malformed lines are reported together."""
    lines = read_lines(path)
    if not lines:
        raise InputError(f"{path} is empty")
    retinaface = lines[0].text.startswith("#")
    if not retinaface and not (len(lines) > 1 and lines[1].text.isdecimal()):
        raise InputError(lines[0].describe(f"unknown format: {FORMATS}"))
    images, problems = [], []
    headings: dict[str, Line] = {}
    try:
        for heading, face_lines in (_retinaface_entries if retinaface else _official_entries)(lines):
            faces = []
            for line in face_lines:
                try:
                    faces.append(_parse_face(line, retinaface))
                except InputError as error:
                    problems.append(str(error))
            name = heading.text.removeprefix("#").strip().replace("\\", "/")
            if headings.setdefault(name, heading) != heading:
                problems.append(heading.describe(f"{name} is already on line {headings[name].number}"))
            images.append(Labelled(name, as_points(faces), heading, face_lines))
    except InputError as error:
        problems.append(str(error))
    if problems:
        raise InputError(list_problems(problems))
    return images
