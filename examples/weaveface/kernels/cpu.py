"""DCNv3's sampling on the CPU. A group's 16 channels are one or two vectors."""

import math
from typing import NamedTuple

import numpy as np
from numba import float32
from torch import Tensor

from weave_kernels.constants import LOG2_E
from weave_kernels.cpu.functions import exp2
from weave_kernels.cpu.launch import Share, kernel, round_up
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, Vector, inline, load, row_sums, splat, subroutine
from weave_kernels.cpu.tiles import copy
from weaveface.kernels import GROUP_WIDTH, POINTS

_COLUMNS, _ROWS = np.array(np.divmod(np.arange(POINTS), 3), np.float32) - 1


class Grid(NamedTuple):
    height: int
    width: int
    groups: int


@subroutine
def softmax(weights: Pointer, logits: Pointer, pitch: int, count: int) -> None:
    """Over the nine points, for `count` sets of logits that are `pitch` apart. `weights` has room for whole vectors."""
    for index in range(count):
        own, highest = logits + index * pitch, logits[index * pitch]
        for point in range(1, POINTS):
            highest = max(highest, own[point])
        for point in range(POINTS):
            weights[index * POINTS + point] = own[point] - highest
    for first in range(0, count * POINTS, LANES):
        weights[first] = exp2(load(weights, first) * LOG2_E)
    for index in range(count):
        own, total = weights + index * POINTS, weights[index * POINTS]
        for point in range(1, POINTS):
            total += own[point]
        scale = float32(1) / total
        for point in range(POINTS):
            own[point] *= scale


@inline
def _split(position: float, size: int) -> tuple[int, float]:
    """The pixel before a position, and the fraction beyond it. Far outside, or NaN, becomes just outside."""
    near = min(position, float32(size)) if position > float32(-2) else float32(-2)
    low = math.floor(near)
    return int(low), near - float32(low) + position * float32(0)


@inline
def _position(y: int, x: int, point: int, offsets: Pointer) -> tuple[float, float]:
    return float32(x) + _COLUMNS[point] + offsets[2 * point], float32(y) + _ROWS[point] + offsets[2 * point + 1]


@subroutine
def _corners_at_the_edge(grid: Grid, column: float, row: float) -> tuple[tuple[int, ...], float, float]:
    (left, across), (top, down) = _split(column, grid.width), _split(row, grid.height)
    step = grid.groups * GROUP_WIDTH
    first, line = (top * grid.width + left) * step, grid.width * step
    has_left, has_right = (left >= 0) & (left < grid.width), (left >= -1) & (left < grid.width - 1)
    has_top, has_bottom = (top >= 0) & (top < grid.height), (top >= -1) & (top < grid.height - 1)
    places = (
        first if has_top & has_left else -1, first + step if has_top & has_right else -1,
        first + line if has_bottom & has_left else -1, first + line + step if has_bottom & has_right else -1,
    )  # fmt: skip
    return places, across, down


@inline
def _read(values: Pointer, place: int) -> Vector:
    return load(values, place) if place >= 0 else splat(0.0)


@inline
def _corners(values: Pointer, grid: Grid, column: float, row: float) -> tuple[tuple[int, ...], Vector, float, float]:
    """Of the four pixels around a position: where they start (-1 outside the map), their values, and its fractions."""
    if (
        (column >= float32(0))
        & (row >= float32(0))
        & (column < float32(grid.width - 1))
        & (row < float32(grid.height - 1))
    ):
        left, top, step = int(column), int(row), grid.groups * GROUP_WIDTH
        a = (top * grid.width + left) * step
        b, c, d = a + step, a + grid.width * step, a + (grid.width + 1) * step
        seen = (load(values, a), load(values, b), load(values, c), load(values, d))
        return (a, b, c, d), seen, column - float32(left), row - float32(top)
    (a, b, c, d), across, down = _corners_at_the_edge(grid, column, row)
    return (a, b, c, d), (_read(values, a), _read(values, b), _read(values, c), _read(values, d)), across, down


@inline
def sample_group(out: Pointer, values: Pointer, grid: Grid, y: int, x: int, offsets: Pointer, weights: Pointer) -> None:
    """One group at one pixel. `values` starts at the group's channels in the image's first pixel."""
    for lane in range(0, GROUP_WIDTH, LANES):
        total = splat(0.0)
        for point in range(POINTS):
            _, (a, b, c, d), across, down = _corners(values + lane, grid, *_position(y, x, point, offsets))
            upper, lower = a + across * (b - a), c + across * (d - c)
            total += weights[point] * (upper + down * (lower - upper))
        out[lane] = total


@kernel
def _sample(share: Share, grid: Grid, values: Pointer, offsets: Pointer, logits: Pointer, out: Pointer) -> None:
    """An item is a row of an image."""
    per_row = grid.width * grid.groups
    weights = zeros(share.arena, round_up(per_row * POINTS, LANES))
    for row in range(share.first, share.stop):
        y, first = row % grid.height, row * per_row
        image = values + (row - y) * per_row * GROUP_WIDTH
        softmax(weights, logits + first * POINTS, POINTS, per_row)
        for x in range(grid.width):
            for group in range(grid.groups):
                index = x * grid.groups + group
                target, own = out + (first + index) * GROUP_WIDTH, offsets + (first + index) * 2 * POINTS
                sample_group(target, image + group * GROUP_WIDTH, grid, y, x, own, weights + index * POINTS)


@inline
def _group_back(
    lanes: Pointer,
    values: Pointer,
    dvalues: Pointer,
    dout: Pointer,
    grid: Grid,
    y: int,
    x: int,
    offsets: Pointer,
    weights: Pointer,
) -> None:
    """Adds to `dvalues`. For each point, three vectors in `lanes` sum to the gradients of dx, dy and its weight."""
    for point in range(POINTS):
        dx, dy, dweight, one = splat(0.0), splat(0.0), splat(0.0), float32(1)
        for lane in range(0, GROUP_WIDTH, LANES):
            places, (a, b, c, d), across, down = _corners(values + lane, grid, *_position(y, x, point, offsets))
            shares = ((one - down) * (one - across), (one - down) * across, down * (one - across), down * across)
            dtotal = load(dout, lane)
            upper, lower, dsample = a + across * (b - a), c + across * (d - c), dtotal * weights[point]
            dx += dsample * (b - a + down * (d - c - b + a))
            dy += dsample * (lower - upper)
            dweight += dtotal * (upper + down * (lower - upper))
            for corner in range(4):
                if places[corner] >= 0:
                    dvalues[places[corner] + lane] = load(dvalues, places[corner] + lane) + dsample * shares[corner]
        lanes[2 * point * LANES], lanes[(2 * point + 1) * LANES], lanes[(2 * POINTS + point) * LANES] = dx, dy, dweight


@kernel
def _sample_back(
    share: Share, grid: Grid, values: Pointer, offsets: Pointer, logits: Pointer, dout: Pointer, dvalues: Pointer,
    doffsets: Pointer, dlogits: Pointer,
) -> None:  # fmt: skip
    """An item is one group of one image, so that no two workers add to the same value."""
    weights, count = zeros(share.arena, round_up(grid.width * POINTS, LANES)), round_up(3 * POINTS, LANES)
    lanes, sums = zeros(share.arena, count * LANES), zeros(share.arena, count)
    for item in range(share.first, share.stop):
        image, group = divmod(item, grid.groups)
        origin = image * grid.height * grid.width * grid.groups + group
        own, down = values + origin * GROUP_WIDTH, dvalues + origin * GROUP_WIDTH
        for y in range(grid.height):
            first = origin + y * grid.width * grid.groups
            softmax(weights, logits + first * POINTS, grid.groups * POINTS, grid.width)
            for x in range(grid.width):
                at, mask = first + x * grid.groups, weights + x * POINTS
                _group_back(lanes, own, down, dout + at * GROUP_WIDTH, grid, y, x, offsets + at * 2 * POINTS, mask)
                for row in range(0, count, LANES):
                    sums[row] = row_sums(lanes + row * LANES)
                copy(doffsets + at * 2 * POINTS, sums, 2 * POINTS)
                mean = float32(0)
                for point in range(POINTS):
                    mean += mask[point] * sums[2 * POINTS + point]
                for point in range(POINTS):
                    dlogits[at * POINTS + point] = mask[point] * (sums[2 * POINTS + point] - mean)


def sample(values: Tensor, *others: Tensor) -> None:
    batch, height, width, groups, _ = values.shape
    _sample(batch * height, (height, width, groups), values, *others)


def sample_back(values: Tensor, *others: Tensor) -> None:
    batch, height, width, groups, _ = values.shape
    _sample_back(batch * groups, (height, width, groups), values, *others)
