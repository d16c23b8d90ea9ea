"""From the two levels to their weighted sum, and to the tokens at half their size. Rows are a chunk's `corners`."""

import triton
import triton.language as tl

from weave_kernels.triton.node.entry import _WEIGHT_SUM_EPSILON, _input_weights
from weave_kernels.triton.node.resize import resized
from weave_kernels.triton.tiles import BLOCK, block_from, read, write
from weave_kernels.triton.weave2.description import CELLS, Shape, cells_of_corners, corners, kernel, over_corners


@triton.jit
def _part(shape: Shape) -> tl.tuple:
    """A program takes one block of columns of one chunk."""
    blocks = tl.cdiv(shape.channels, BLOCK)
    return tl.program_id(0) // blocks, block_from(tl.program_id(0) % blocks * BLOCK)


@kernel
def weigh(
    own: tl.tensor, neighbour: tl.tensor, learned: tl.tensor, summed: tl.tensor, tokens: tl.tensor, kept: tl.tensor,
    winners: tl.tensor, per_image: tl.int32, height: tl.int32, width: tl.int32, source_height: tl.int32,
    source_width: tl.int32, resize: tl.constexpr, shape: Shape,
) -> None:  # fmt: skip
    """`kept` and `winners` keep what `resized` gives."""
    C: tl.constexpr = shape.channels
    chunk, column = _part(shape)
    pixel, live, part = corners(chunk, per_image, height, width)
    x1 = read(own, pixel, live, column, C, C)
    if resize == "same":
        x2 = read(neighbour, pixel, live, column, C, C)
    else:
        sizes = (height, width, source_height, source_width)
        x2, winner = resized(neighbour, pixel, live, column, sizes, resize == "pool", shape)
        if kept is not None:
            write(kept, pixel, live, column, C, C, x2)
        if winners is not None:
            write(winners, pixel, live, column, C, C, winner)
        first, second, share = _input_weights(learned, 0)
        x1, x2 = x1 * (first * share), x2 * (second * share)
    write(summed, pixel, live, column, C, C, x1 + x2)
    cell = chunk * CELLS + tl.arange(0, CELLS)[:, None]
    write(tokens, cell, True, column, C, 2 * C, over_corners(x1 * part))
    write(tokens + C, cell, True, column, C, 2 * C, over_corners(x2 * part))


@kernel
def weigh_back(
    own: tl.tensor, kept: tl.tensor, learned: tl.tensor, dsummed: tl.tensor, dtokens: tl.tensor, down: tl.tensor,
    dresized: tl.tensor, terms: tl.tensor, per_image: tl.int32, height: tl.int32, width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Without `kept`, the levels were neither resized nor weighted."""
    C: tl.constexpr = shape.channels
    chunk, column = _part(shape)
    pixel, live, part = corners(chunk, per_image, height, width)
    d, cell = read(dsummed, pixel, live, column, C, C), cells_of_corners(chunk)
    d1 = d + part * read(dtokens, cell, live, column, C, 2 * C)
    d2 = d + part * read(dtokens + C, cell, live, column, C, 2 * C)
    if kept is not None:
        first, second, share = _input_weights(learned, 0)
        x1, x2 = read(own, pixel, live, column, C, C), read(kept, pixel, live, column, C, C)
        slope1, slope2 = tl.sum(d1 * x1) * share * share, tl.sum(d2 * x2) * share * share
        pair = terms + 2 * tl.program_id(0).to(tl.int64)
        tl.store(pair, tl.where(first > 0, slope1 * (second + _WEIGHT_SUM_EPSILON) - slope2 * second, 0.0))
        tl.store(pair + 1, tl.where(second > 0, slope2 * (first + _WEIGHT_SUM_EPSILON) - slope1 * first, 0.0))
        d1, d2 = d1 * (first * share), d2 * (second * share)
    write(down, pixel, live, column, C, C, d1)
    write(dresized, pixel, live, column, C, C, d2)
