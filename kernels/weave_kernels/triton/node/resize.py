"""The neighbour's value at pixels of the node's own level, and its gradient."""

import triton
import triton.language as tl

from weave_kernels.triton.node.tiles import Shape, kernel, read, tile_rows, write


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
def _locate(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    line = pixel // width
    return line // height, (line % height).to(tl.int32), (pixel % width).to(tl.int32)


@triton.jit
def resized(
    neighbour: tl.tensor, pixel: tl.tensor, live: tl.tensor, sizes: tl.tuple, pools: tl.constexpr, shape: Shape
) -> tl.tuple:
    """The values and, for the pool, which of the nine taps gave each: the first of equal ones, as in PyTorch."""
    height, width, source_height, source_width = sizes
    image, y, x = _locate(pixel, height, width)
    column = tl.arange(0, shape.padded_channels)[None, :]
    value, winner = (
        tl.zeros((shape.rows, shape.padded_channels), tl.float32),
        tl.zeros((shape.rows, shape.padded_channels), tl.int32),
    )
    if pools:
        value -= float("inf")
        for tap in range(9):
            row = 2 * y - _padding(height, source_height) + tap // 3
            place = 2 * x - _padding(width, source_width) + tap % 3
            inside = live & (row >= 0) & (row < source_height) & (place >= 0) & (place < source_width)
            seen = read(neighbour, (image * source_height + row) * source_width + place, inside, column, shape.channels)
            wins = (seen > value) | (seen != seen)
            value, winner = tl.where(wins, seen, value), tl.where(wins, tap, winner)
    else:
        top, bottom, down = _taps(y, height, source_height)
        left, right, across = _taps(x, width, source_width)
        for corner in tl.static_range(4):
            row, place = bottom if corner // 2 else top, right if corner % 2 else left
            weight = (down if corner // 2 else 1 - down) * (across if corner % 2 else 1 - across)
            value += weight * read(
                neighbour, (image * source_height + row) * source_width + place, live, column, shape.channels
            )
    return value, winner


@triton.jit
def _readers(index: tl.tensor, size: tl.tensor, source_size: tl.tensor, pools: tl.constexpr) -> tl.tuple:
    """The first position that may read the source's `index`, and a bound on how many do."""
    if pools:
        return (index + _padding(size, source_size) + 1) // 2 - 1, 2
    else:
        first = (tl.maximum(2 * index.to(tl.int64) - 1, 0) * size - source_size) // (2 * source_size)
        return tl.maximum(first, 0).to(tl.int32), 2 * size // source_size + 2


@triton.jit
def _share(reader: tl.tensor, index: tl.tensor, size: tl.tensor, source_size: tl.tensor) -> tl.tensor:
    low, high, fraction = _taps(reader, size, source_size)
    return tl.where(low == index, 1 - fraction, 0.0) + tl.where(high == index, fraction, 0.0)


@kernel
def resize_back(
    dresized: tl.tensor, winners: tl.tensor, dneighbour: tl.tensor,
    batch: tl.int32, height: tl.int32, width: tl.int32, source_height: tl.int32, source_width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Each pixel of the neighbour gathers from those that read it, so nothing is added atomically."""
    pixel, live = tile_rows(batch, source_height, source_width, shape)
    image, y, x = _locate(pixel, source_height, source_width)
    column = tl.arange(0, shape.padded_channels)[None, :]
    top, rows = _readers(y, height, source_height, winners is not None)
    left, places = _readers(x, width, source_width, winners is not None)
    total = tl.zeros((shape.rows, shape.padded_channels), tl.float32)
    for index in range(rows * places):
        row, place = top + index // places, left + index % places
        reader = (image * height + row) * width + place
        inside = live & (row >= 0) & (row < height) & (place >= 0) & (place < width)
        if winners is not None:
            line, step = y + _padding(height, source_height) - 2 * row, x + _padding(width, source_width) - 2 * place
            inside &= (line >= 0) & (step >= 0)
            weight = tl.where(read(winners, reader, inside, column, shape.channels) == 3 * line + step, 1.0, 0.0)
        else:
            weight = _share(row, y, height, source_height) * _share(place, x, width, source_width)
            inside &= weight > 0
        total += weight * read(dresized, reader, inside, column, shape.channels)
    write(dneighbour, pixel, live, column, shape.channels, total)
