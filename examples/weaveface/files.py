"""Reading lines of numbers, and writing files without losing any."""

import os
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple

import numpy as np

from weaveface.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
MAX_NUMBER = 1e9


class Line(NamedTuple):
    """A line of a text file that knows where it came from."""

    path: Path
    number: int
    text: str

    def describe(self, problem: str) -> str:
        return f"{self.path}:{self.number}: {problem}"

    def error(self, expected: str) -> InputError:
        return InputError(self.describe(f"expected {expected}, found {self.text[:80]!r}"))

    def as_count(self) -> int:
        if not (self.text.isdecimal() and len(self.text) < 10):
            raise self.error("the number of faces")
        return int(self.text)

    def as_numbers(self, lengths: Container[int], expected: str) -> list[float]:
        try:
            values = [float(word) for word in self.text.split()]
        except ValueError:
            raise self.error(expected) from None
        if len(values) not in lengths or not all(abs(value) < MAX_NUMBER for value in values):
            raise self.error(expected)
        return values


def read_lines(path: Path) -> list[Line]:
    """The lines of a UTF-8 file that are not blank, stripped."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    return [Line(path, number, text) for number, line in enumerate(lines, 1) if (text := line.strip())]


def parse_table(lines: Sequence[Line], columns: str) -> np.ndarray:
    """One row a line, with a number for each word of `columns`."""
    width = len(columns.split())
    return np.array([line.as_numbers((width,), f"'{columns}'") for line in lines]).reshape(-1, width)


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists: remove it or choose another name")


@contextmanager
def _staged(path: Path, content: bytes) -> Iterator[Path]:
    """A hidden file beside `path` that holds all of `content`, and is gone afterwards. An error names `path`."""
    partial = path.with_name(f".{token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_new(path: Path, content: bytes) -> None:
    """Creates `path` whole or not at all, and fails rather than overwrite it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _staged(path, content) as partial:
        path.touch(exist_ok=False)  # Claims the name. A hard link would too, but memory cards have none.
        try:
            partial.replace(path)
        except OSError:
            path.unlink()
            raise


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces `path` such that a kill at any moment leaves either the old content or the new."""
    with _staged(path, content) as partial:
        partial.replace(path)
