"""A node's channels-last inputs, outputs and gradients, in float32 or in bfloat16. Offsets count their elements."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from weave_kernels.cpu.bfloat16 import load_halves, store_halves
from weave_kernels.cpu.matrices import Matrix, copy_rows, get, put
from weave_kernels.cpu.memory import prefer_huge_pages
from weave_kernels.cpu.simd import LANES, Pointer, Vector, inline, subroutine
from weave_kernels.cpu.tiles import load_some, store_some

_DTYPES = (torch.float32, torch.bfloat16)


class Map(NamedTuple):
    data: Pointer
    start: int
    channels: int
    is_half: bool

    @staticmethod
    def dtypes() -> tuple[torch.dtype, ...]:
        return _DTYPES

    @classmethod
    def of(cls, x: Tensor) -> "Map":
        x = readable(x)
        return cls(x, 0, x.shape[1], x.dtype is torch.bfloat16)


def readable(x: Tensor) -> Tensor:
    return x if x.dtype in _DTYPES else x.float()


@contextmanager
def writing(x: Tensor, dtypes: tuple[torch.dtype, ...] = _DTYPES) -> Iterator[Tensor]:
    """`x` if it has one of the `dtypes`, or else a float32 tensor that is copied to it afterwards."""
    written = x if x.dtype in dtypes else torch.empty_like(x, dtype=torch.float32)
    prefer_huge_pages(written)
    yield written
    if written is not x:
        x.copy_(written)


@inline
def from_pixel(x: Map, pixel: int) -> Map:
    return Map(x.data, x.start + pixel * x.channels, x.channels, x.is_half)


@inline
def read(x: Map, pixel: int, channel: int) -> Vector:
    """Zeros beyond the last channel."""
    offset, count = x.start + pixel * x.channels + channel, x.channels - channel
    if x.is_half:  # A constant count leaves out the mask.
        return load_halves(x.data, offset, LANES) if count >= LANES else load_halves(x.data, offset, count)
    return load_some(x.data, offset, count)


@inline
def write(x: Map, pixel: int, channel: int, value: Vector) -> None:
    offset, count = x.start + pixel * x.channels + channel, x.channels - channel
    if not x.is_half:
        store_some(x.data, offset, count, value)
    elif count >= LANES:
        store_halves(x.data, offset, LANES, value)
    else:
        store_halves(x.data, offset, count, value)


@inline
def lines_of(x: Map, rows_per_pixel: int = 1) -> Matrix:
    """Its memory as rows of floats, which for bfloat16 serve only to be fetched."""
    return Matrix(x.data + (x.start >> x.is_half), (x.channels >> x.is_half) // rows_per_pixel)


@subroutine
def read_pixels(target: Matrix, x: Map, first: int, count: int) -> None:
    if not x.is_half:
        copy_rows(target, lines_of(from_pixel(x, first)), count, x.channels)
        return
    for pixel in range(count):
        for channel in range(0, x.channels, LANES):
            put(target, pixel, channel, read(x, first + pixel, channel))


@subroutine
def write_pixels(x: Map, first: int, source: Matrix, count: int) -> None:
    if not x.is_half:
        copy_rows(lines_of(from_pixel(x, first)), source, count, x.channels)
        return
    for pixel in range(count):
        for channel in range(0, x.channels, LANES):
            write(x, first + pixel, channel, get(source, pixel, channel))
