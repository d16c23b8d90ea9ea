"""What the readers of all label formats share."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from weaveface.errors import InputError

LISTED_PROBLEMS = 20
FORMATS = (
    "the accepted labels are RetinaFace's label.txt, WIDER FACE's *_bbx_gt.txt, a COCO .json file, "
    "and a folder of YOLO .txt files"
)


class Source(Protocol):
    """A place in a label file."""

    def describe(self, problem: str) -> str: ...


class Entry(NamedTuple):
    """A source without a line number."""

    place: str

    def describe(self, problem: str) -> str:
        return f"{self.place}: {problem}"


class Labelled(NamedTuple):
    """One image's labels. `points` is `[faces, 7, 2]`: two box corners, then five landmarks or NaN."""

    name: str
    points: np.ndarray
    heading: Source
    lines: Sequence[Source]
    size: tuple[int | None, int | None] = (None, None)  # The width and height at which it was labelled, if stated.


def list_problems(problems: Sequence[str]) -> str:
    more = [f"and {len(problems) - LISTED_PROBLEMS:,} more"] if len(problems) > LISTED_PROBLEMS else []
    return "\n".join([*problems[:LISTED_PROBLEMS], *more])


def face_points(xywh: Sequence[float], marks: Sequence[float] = (), unlabelled: float = 0) -> list[float]:
    """A face's 14 numbers. `marks` is empty, five `x y`, or five `x y visibility`, which may be `unlabelled`."""
    x, y, width, height = xywh
    step = 3 if len(marks) == 15 else 2
    landmarks = list(zip(marks[::step], marks[1::step], strict=True))
    if not landmarks or (-1, -1) in landmarks or (unlabelled in marks[2::3] if step == 3 else (0, 0) in landmarks):
        landmarks = [(np.nan, np.nan)] * 5
    return [x, y, x + width, y + height, *(value for point in landmarks for value in point)]


def as_points(faces: Sequence[Sequence[float]]) -> np.ndarray:
    return np.array(faces, np.float32).reshape(-1, 7, 2)


def face_classes(path: Path, used: Collection[str], asked: Collection[str]) -> set[str]:
    """Those that were asked for, or else the only one, or else the one called face."""
    listing = ", ".join(sorted(used)[:LISTED_PROBLEMS])
    if unknown := set(asked) - set(used):
        raise InputError(f"{path} has no box of the class {min(unknown)}: its classes are {listing}")
    if asked or len(used) <= 1:
        return set(asked or used)
    if len(named := {name for name in used if "face" in name.lower()}) == 1 and min(named).lower() == "face":
        return named
    raise InputError(f"{path} has the classes {listing}: say which are faces with --face-class")
