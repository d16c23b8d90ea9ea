"""The neighbour's value at pixels of the node's own level, and its gradient."""

import triton
import triton.language as tl

from weave_kernels.triton.node.shape import Shape, kernel
from weave_kernels.triton.sums import add_up
from weave_kernels.triton.tiles import BLOCK, block_from, read, tile_rows, write, zeros


@triton.jit
def _taps(index: tl.tensor, size: tl.tensor, source_size: tl.tensor) -> tl.tuple:
    """Two positions, and the weight of the second."""
    position = tl.maximum(tl.div_rn(source_size.to(tl.float32), size.to(tl.float32)) * (index + 0.5) - 0.5, 0.0)
    low = tl.minimum(position.to(tl.int32), source_size - 1)
    return low, tl.minimum(low + 1, source_size - 1), position - low


@triton.jit
def _padding(size: tl.tensor, source_size: tl.tensor) -> tl.tensor:
    return (2 * size + 1 - source_size) // 2


@triton.jit
def locate(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The image, and the position in it."""
    line = (pixel.to(tl.uint32) // width.to(tl.uint32)).to(tl.int32)
    image = (line.to(tl.uint32) // height.to(tl.uint32)).to(tl.int32)
    return image, line - image * height, pixel - line * width


@triton.jit
def resized(
    neighbour: tl.tensor, pixel: tl.tensor, live: tl.tensor, column: tl.tensor, sizes: tl.tuple, pools: tl.constexpr,
    shape: Shape,
) -> tl.tuple:  # fmt: skip
    """The values and, for the pool, which of the nine taps gave each: the first of equal ones, as in PyTorch."""
    height, width, source_height, source_width = sizes
    image, y, x = locate(pixel, height, width)
    value = zeros(column, shape)
    winner = value.to(tl.int32)
    if pools:
        value -= float("inf")
        for line in range(3):
            row = 2 * y - _padding(height, source_height) + line
            for step in tl.static_range(3):
                place = 2 * x - _padding(width, source_width) + step
                inside = live & (row >= 0) & (row < source_height) & (place >= 0) & (place < source_width)
                source = (image * source_height + row) * source_width + place
                seen = read(neighbour, source, inside, column, shape.channels, shape.channels)
                wins = (seen > value) | (seen != seen)
                value, winner = tl.where(wins, seen, value), tl.where(wins, 3 * line + step, winner)
    else:
        top, bottom, down = _taps(y, height, source_height)
        left, right, across = _taps(x, width, source_width)
        for corner in tl.static_range(4):
            row, place = bottom if corner // 2 else top, right if corner % 2 else left
            weight = (down if corner // 2 else 1 - down) * (across if corner % 2 else 1 - across)
            source = (image * source_height + row) * source_width + place
            value += weight * read(neighbour, source, live, column, shape.channels, shape.channels)
    return value, winner


@triton.jit
def _readers(index: tl.tensor, size: tl.tensor, source_size: tl.tensor, pools: tl.constexpr) -> tl.tuple:
    """The first position that may read the source's `index`, and a bound on how many do."""
    if pools:
        return (index + _padding(size, source_size) + 1) // 2 - 1, 2
    else:
        first = (tl.maximum(2 * index.to(tl.int64) - 1, 0) * size + source_size) // (2 * source_size)
        return first.to(tl.int32), tl.cdiv(2 * size, source_size)


@triton.jit
def _share(reader: tl.tensor, index: tl.tensor, size: tl.tensor, source_size: tl.tensor) -> tl.tensor:
    low, high, fraction = _taps(reader, size, source_size)
    return tl.where(low == index, 1 - fraction, 0.0) + tl.where(high == index, fraction, 0.0)


@triton.jit
def _gather_back(
    dresized: tl.tensor, winners: tl.tensor, pixel: tl.tensor, live: tl.tensor, column: tl.tensor, sizes: tl.tuple,
    shape: Shape,
) -> tl.tensor:  # fmt: skip
    height, width, source_height, source_width = sizes
    image, y, x = locate(pixel, source_height, source_width)
    top, rows = _readers(y, height, source_height, winners is not None)
    left, places = _readers(x, width, source_width, winners is not None)
    total = zeros(column, shape)
    for down in range(rows):
        for across in range(0, places, 2):
            for second in tl.static_range(2):
                row, place = top + down, left + across + second
                reader = (image * height + row) * width + place
                inside = live & (row >= 0) & (row < height) & (place >= 0) & (place < width)
                if winners is not None:
                    line = y + _padding(height, source_height) - 2 * row
                    step = x + _padding(width, source_width) - 2 * place
                    inside &= (line >= 0) & (step >= 0)
                    winner = read(winners, reader, inside, column, shape.channels, shape.channels)
                    weight = tl.where(winner == 3 * line + step, 1.0, 0.0)
                else:
                    weight = _share(row, y, height, source_height) * _share(place, x, width, source_width)
                    inside &= weight > 0
                total += weight * read(dresized, reader, inside, column, shape.channels, shape.channels)
    return total


@kernel
def resize_back(
    dresized: tl.tensor, winners: tl.tensor, dneighbour: tl.tensor, sums: tl.tuple, programs: tl.int32,
    pixels: tl.int32, height: tl.int32, width: tl.int32, source_height: tl.int32, source_width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Each of the neighbour's `pixels` gathers from those that read it. The first `programs` add up `sums` instead."""
    program, blocks = tl.program_id(0) - programs, tl.cdiv(shape.channels, BLOCK)
    if program < 0:
        add_up(tl.program_id(0), sums)
    else:
        pixel, live = tile_rows(program // blocks, pixels, shape)
        column, sizes = block_from(program % blocks * BLOCK), (height, width, source_height, source_width)
        total = _gather_back(dresized, winners, pixel, live, column, sizes, shape)
        write(dneighbour, pixel, live, column, shape.channels, shape.channels, total)
