"""DCNv3's softmax and sampling for a tile of pixels, a group at a time.

Places and weights are worked out with a pixel in each lane; the samples themselves with a channel in each lane.
The map has a border of two zeros, so that no sample needs a test. Its rows share the border between them.
"""

from typing import NamedTuple

from weave_kernels.constants import LOG2_E
from weave_kernels.cpu.functions import exp2
from weave_kernels.cpu.matrices import Matrix, get, put
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    floor,
    if_at_least,
    inline,
    load,
    row_sums,
    splat,
    subroutine,
)
from weave_kernels.interface import GROUP_WIDTH, POINTS

TILE = 32
BORDER = 2
_PER_GROUP = POINTS * TILE


class Sampler(NamedTuple):
    """The pointers hold `[points, TILE]`, once for each corner or axis."""

    height: int
    width: int
    channels: int
    pixels: Pointer  # [2, TILE]: the tile's x and y.
    mask: Pointer
    fractions: Pointer
    places: Pointer  # Of the upper left corner.
    shares: Pointer
    products: Pointer  # [4, TILE, LANES]


@inline
def place_of(width: int, y: int, x: int) -> int:
    return (y + BORDER) * (width + BORDER) + x + BORDER


@inline
def bordered_size(height: int, width: int) -> int:
    return place_of(width, height + BORDER, 0)


@subroutine
def new_sampler(arena: Pointer, height: int, width: int, channels: int) -> Sampler:
    return Sampler(
        height, width, channels, zeros(arena, 2 * TILE), zeros(arena, _PER_GROUP), zeros(arena, 2 * _PER_GROUP),
        zeros(arena, _PER_GROUP), zeros(arena, 4 * _PER_GROUP), zeros(arena, 4 * TILE * LANES),
    )  # fmt: skip


@inline
def move_to(sampler: Sampler, first: int) -> None:
    """`first` is a pixel of one image."""
    y, x = divmod(first, sampler.width)
    for pixel in range(TILE):
        sampler.pixels[pixel], sampler.pixels[TILE + pixel] = x, y
        x, y = (x + 1, y) if x + 1 < sampler.width else (0, y + 1)


@inline
def _split(position: Vector, size: int) -> tuple[Vector, Vector]:
    """The pixel before a position, and the fraction beyond it. Far outside, or NaN, becomes just outside."""
    near = if_at_least(splat(-BORDER), position, splat(-BORDER), min(position, size))
    low = floor(near)
    return low, near - low + position * 0.0


@subroutine
def locate(sampler: Sampler, offsets: Pointer, logits: Pointer) -> None:
    """From one group's `[points, 2, TILE]` offsets and `[points, TILE]` logits."""
    for lane in range(0, TILE, LANES):
        highest, total = load(logits, lane), splat(0.0)
        for here in range(lane + TILE, _PER_GROUP, TILE):
            highest = max(highest, load(logits, here))
        for here in range(lane, _PER_GROUP, TILE):
            odds = exp2((load(logits, here) - highest) * LOG2_E)
            sampler.mask[here], total = odds, total + odds
        x, y, scale = load(sampler.pixels, lane), load(sampler.pixels, TILE + lane), 1.0 / total
        for point in range(POINTS):
            here, pair = point * TILE + lane, offsets + (2 * point * TILE + lane)
            left, across = _split(x + (point // 3 - 1) + load(pair, 0), sampler.width)
            top, down = _split(y + (point % 3 - 1) + load(pair, TILE), sampler.height)
            weight = load(sampler.mask, here) * scale
            sampler.mask[here], sampler.fractions[here], sampler.fractions[_PER_GROUP + here] = weight, across, down
            sampler.places[here] = place_of(sampler.width, top, left)
            upper, lower, shares = weight * (1.0 - down), weight * down, sampler.shares + here
            shares[0], shares[_PER_GROUP] = upper * (1.0 - across), upper * across
            shares[2 * _PER_GROUP], shares[3 * _PER_GROUP] = lower * (1.0 - across), lower * across


@inline
def _corner_steps(sampler: Sampler) -> tuple[int, int, int, int]:
    line = (sampler.width + BORDER) * sampler.channels
    return 0, sampler.channels, line, line + sampler.channels


@subroutine
def gather(out: Matrix, sampler: Sampler, values: Pointer, count: int) -> None:
    """`out` and `values` start at the located group's channels."""
    _, b, c, d = _corner_steps(sampler)
    for lane in range(0, GROUP_WIDTH, LANES):
        for pixel in range(count):
            total = splat(0.0)
            for point in range(POINTS):
                here = point * TILE + pixel
                corner, shares = values + (int(sampler.places[here]) * sampler.channels + lane), sampler.shares + here
                upper = shares[0] * load(corner, 0) + shares[_PER_GROUP] * load(corner, b)
                total += upper + shares[2 * _PER_GROUP] * load(corner, c) + shares[3 * _PER_GROUP] * load(corner, d)
            put(out, pixel, lane, total)


@inline
def _scatter(sampler: Sampler, point: int, values: Pointer, dvalues: Pointer, dout: Matrix, count: int) -> None:
    """Adds to `dvalues`, and leaves each corner's values times `dout` in `sampler.products`."""
    steps = _corner_steps(sampler)
    for pixel in range(count):
        here = point * TILE + pixel
        start = int(sampler.places[here]) * sampler.channels
        for corner in range(4):
            product, share = splat(0.0), sampler.shares[corner * _PER_GROUP + here]
            for lane in range(0, GROUP_WIDTH, LANES):
                at, d = start + steps[corner] + lane, get(dout, pixel, lane)
                product += d * load(values, at)
                dvalues[at] = load(dvalues, at) + d * share
            sampler.products[(corner * TILE + pixel) * LANES] = product


@subroutine
def gather_back(
    doffsets: Pointer, dlogits: Pointer, dvalues: Pointer, sampler: Sampler, values: Pointer, dout: Matrix, count: int
) -> None:
    for point in range(POINTS):
        _scatter(sampler, point, values, dvalues, dout, count)
        for lane in range(0, TILE, LANES):
            here, dots, corner = point * TILE + lane, sampler.products + lane * LANES, TILE * LANES
            a, b, c, d = (
                row_sums(dots),
                row_sums(dots + corner),
                row_sums(dots + 2 * corner),
                row_sums(dots + 3 * corner),
            )
            across, down = load(sampler.fractions, here), load(sampler.fractions, _PER_GROUP + here)
            upper, lower, weight = a + across * (b - a), c + across * (d - c), load(sampler.mask, here)
            doffsets[2 * point * TILE + lane] = weight * (b - a + down * (d - c - b + a))
            doffsets[(2 * point + 1) * TILE + lane] = weight * (lower - upper)
            dlogits[here] = weight * (upper + down * (lower - upper))
    for lane in range(0, TILE, LANES):
        total = splat(0.0)
        for here in range(lane, _PER_GROUP, TILE):
            total += load(dlogits, here)
        for here in range(lane, _PER_GROUP, TILE):
            dlogits[here] = load(dlogits, here) - load(sampler.mask, here) * total
