"""How every node reads its two levels: the neighbour resized to its own, a weight for each, and their gradients."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from numba import float32
from torch import Tensor

from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.maps import Map, from_pixel, read, read_pixels, writing
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, Vector, if_at_least, inline, splat, subroutine
from weave_kernels.cpu.tiles import add_some, load_some, store_some
from weave_kernels.interface import WEIGHT_SUM_EPSILON, NodeInputs, Weave2Inputs


class Levels(NamedTuple):
    height: int
    width: int
    neighbour_height: int
    neighbour_width: int
    channels: int
    pools: bool
    resizes: bool
    weighted: bool
    rounds: bool  # The layers' products may round their factors to bfloat16.

    @classmethod
    def of(cls, inputs: NodeInputs | Weave2Inputs) -> "Levels":
        (_, channels, height, width), (_, _, rows, columns) = inputs.own.shape, inputs.neighbour.shape
        resizes, rounds = inputs.pools or (rows, columns) != (height, width), inputs.dtype is torch.bfloat16
        return cls(height, width, rows, columns, channels, inputs.pools, resizes, inputs.sizes.weighted, rounds)


@subroutine
def input_weights(arena: Pointer, levels: Levels, learned: Pointer) -> Pointer:
    """The two normalised weights, then the sum that they were divided by."""
    weights = zeros(arena, 3)
    weights[0] = weights[1] = 1.0
    if levels.weighted:
        first, second = max(learned[0], 0.0), max(learned[1], 0.0)
        weights[2] = first + second + WEIGHT_SUM_EPSILON
        weights[0], weights[1] = first / weights[2], second / weights[2]
    return weights


@subroutine
def input_weights_back(dlearned: Pointer, learned: Pointer, weights: Pointer, lanes: Pointer) -> None:
    """From a vector of terms of each normalised weight's gradient."""
    first = second = 0.0
    for lane in range(LANES):
        first, second = first + lanes[lane], second + lanes[LANES + lane]
    for index, (direct, other) in enumerate(((first, second), (second, first))):
        # Not `direct * (1 - weight)`, which loses its digits where one weight is nearly all.
        slope = (direct - other) * weights[1 - index] + direct * WEIGHT_SUM_EPSILON / weights[2]
        dlearned[index] = slope / weights[2] if learned[index] > 0 else 0.0


@inline
def _taps(index: int, size: int, source_size: int) -> tuple[int, int, float]:
    """Two positions and the weight of the second, rounded as PyTorch rounds them."""
    position = max(float32(source_size) / float32(size) * (float32(index) + float32(0.5)) - float32(0.5), float32(0))
    low = min(int(position), source_size - 1)
    return low, min(low + 1, source_size - 1), position - float32(low)


@inline
def _corners(levels: Levels, y: int, x: int) -> tuple[tuple[int, float], ...]:
    top, bottom, down = _taps(y, levels.height, levels.neighbour_height)
    left, right, across = _taps(x, levels.width, levels.neighbour_width)
    top, bottom, one = top * levels.neighbour_width, bottom * levels.neighbour_width, float32(1)
    return (
        (top + left, (one - down) * (one - across)), (top + right, (one - down) * across),
        (bottom + left, down * (one - across)), (bottom + right, down * across),
    )  # fmt: skip


@inline
def _window(levels: Levels, y: int, x: int) -> tuple[int, int]:
    """Where a pixel's 3x3 window starts, perhaps in the padding."""
    return 2 * y - (2 * levels.height + 1 - levels.neighbour_height) // 2, 2 * x - (
        2 * levels.width + 1 - levels.neighbour_width
    ) // 2


@inline
def _tap(levels: Levels, image: Map, y: int, x: int, channel: int) -> tuple[Vector, int]:
    """The value and its offset; in the padding, zeros and -1."""
    if (y < 0) | (y >= levels.neighbour_height) | (x < 0) | (x >= levels.neighbour_width):
        return splat(0.0), -1
    pixel = y * levels.neighbour_width + x
    return read(image, pixel, channel), pixel * levels.channels + channel


@inline
def _maximum(levels: Levels, image: Map, top: int, left: int, channel: int) -> Vector:
    highest, nans = splat(-math.inf), splat(0.0)
    is_inside = (top >= 0) & (top + 3 <= levels.neighbour_height) & (left >= 0) & (left + 3 <= levels.neighbour_width)
    if is_inside:
        for line in range(top, top + 3):
            pixel = line * levels.neighbour_width + left
            a, b, c = read(image, pixel, channel), read(image, pixel + 1, channel), read(image, pixel + 2, channel)
            highest, nans = max(highest, max(max(a, b), c)), nans + min(abs(a) + abs(b) + abs(c), 0.0)
        return highest + nans
    for tap in range(9):
        value, _ = _tap(levels, image, top + tap // 3, left + tap % 3, channel)
        highest, nans = max(highest, value), nans + min(abs(value), 0.0)  # `max` would drop a NaN in `value`.
    return highest + nans


@inline
def _first_pixel(levels: Levels, image: int) -> int:
    return image * levels.neighbour_height * levels.neighbour_width


@subroutine
def read_neighbour(target: Matrix, levels: Levels, neighbour: Map, first: int, count: int) -> None:
    """Pixels `first` to `first + count`, into padded rows."""
    if not levels.resizes:
        read_pixels(target, neighbour, first, count)
        return
    row, x = divmod(first, levels.width)
    batch, y = divmod(row, levels.height)
    for index in range(count):
        image, out = from_pixel(neighbour, _first_pixel(levels, batch)), target.data + index * target.pitch
        if levels.pools:
            top, left = _window(levels, y, x)
            for channel in range(0, levels.channels, LANES):
                out[channel] = _maximum(levels, image, top, left, channel)
        else:
            corners = _corners(levels, y, x)
            for channel in range(0, levels.channels, LANES):
                total = splat(0.0)
                for pixel, part in corners:
                    total += part * read(image, pixel, channel)
                out[channel] = total
        x += 1
        if x == levels.width:
            x, y = 0, y + 1
            if y == levels.height:
                y, batch = 0, batch + 1


@inline
def _clear_ahead(levels: Levels, dimage: Pointer, y: int, start: int) -> int:
    """Zeroes from `start` through all that row `y` adds to, just before it is needed. Gives the next start."""
    last = _window(levels, y, 0)[0] + 2 if levels.pools else _taps(y, levels.height, levels.neighbour_height)[1]
    rows = levels.neighbour_height if y == levels.height - 1 else min(last + 1, levels.neighbour_height)
    stop = rows * levels.neighbour_width * levels.channels
    for offset in range(start, stop, LANES):
        store_some(dimage, offset, stop - offset, splat(0.0))
    return stop


@kernel
def resize_back(share: Share, levels: Levels, neighbour: Map, dresized: Pointer, dneighbour: Pointer) -> None:
    """An item is a whole image, so that no two workers add to one pixel."""
    cleared = 0
    for row in range(share.first * levels.height, share.stop * levels.height):
        batch, y = divmod(row, levels.height)
        first = _first_pixel(levels, batch)
        image, dimage = from_pixel(neighbour, first), dneighbour + first * levels.channels
        cleared = _clear_ahead(levels, dimage, y, cleared if y else 0)
        for x in range(levels.width):
            corners, (top, left) = _corners(levels, y, x), _window(levels, y, x)
            for channel in range(0, levels.channels, LANES):
                count = levels.channels - channel
                d = load_some(dresized, (row * levels.width + x) * levels.channels + channel, count)
                if not levels.pools:
                    for pixel, part in corners:
                        add_some(dimage, pixel * levels.channels + channel, count, part * d)
                    continue
                highest = _maximum(levels, image, top, left, channel)
                for tap in range(9):  # The first of equal maxima takes it all, as in PyTorch.
                    value, offset = _tap(levels, image, top + tap // 3, left + tap % 3, channel)
                    if offset >= 0:
                        add_some(dimage, offset, count, if_at_least(value, highest, d, splat(0.0)))
                    d = if_at_least(value, highest, splat(0.0), d)


@contextmanager
def gradients_of_maps(
    levels: Levels, neighbour: Map, down: Tensor, dneighbour: Tensor, scratch: Pointer
) -> Iterator[tuple[Map, Map]]:
    """Where a kernel is to write the gradients of its own level and, in `scratch`, of the resized neighbour."""
    with writing(down) as own, writing(dneighbour, (torch.float32,)) as other:
        yield Map.of(own), Map(scratch, 0, levels.channels, False) if levels.resizes else Map.of(other)
        if levels.resizes:
            resize_back(len(down), levels, neighbour, scratch, other)
