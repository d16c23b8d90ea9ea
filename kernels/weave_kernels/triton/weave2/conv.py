"""The separable convolution and its BatchNorm, beside the identity path. Rows are pixels.

The taps are those of the paper's node, which convolves its scanned channels: here, `shape.scanned` is all of them.
"""

import triton
import triton.language as tl

from weave_kernels.triton.functions import silu, silu_slope
from weave_kernels.triton.node.projection import _tap, _tap_weight
from weave_kernels.triton.node.resize import locate
from weave_kernels.triton.norms import batch_norm, batch_norm_back, normalised, track, write_tally
from weave_kernels.triton.tiles import (
    BLOCK,
    block_from,
    exists,
    own_term,
    read,
    stored,
    tile_rows,
    times,
    times_back,
    write,
    write_sum,
    zeros,
)
from weave_kernels.triton.weave2.description import Shape, kernel


@triton.jit
def _place(pixel: tl.tensor, live: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    _, y, x = locate(pixel, height, width)
    return pixel, live, y, x, height, width


@triton.jit
def _finish(
    x: tl.tensor, summed: tl.tensor, bn: tl.tuple, out: tl.tensor, pixel: tl.tensor, live: tl.tensor,
    column: tl.tensor, shape: Shape,
) -> None:  # fmt: skip
    C: tl.constexpr = shape.channels
    x = normalised(x, batch_norm(bn, 0, column, C, shape.epsilon))
    write(out, pixel, live, column, C, C, read(summed, pixel, live, column, C, C) + x)


@kernel
def convolve(
    rectified: tl.tensor, depthwise: tl.tensor, pointwise: tl.tensor, convolved: tl.tensor, mixed: tl.tensor,
    tallies: tl.tensor, summed: tl.tensor, bn: tl.tuple, out: tl.tensor, pixels: tl.int32, height: tl.int32,
    width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """With `tallies` it measures the moments, and leaves `out` to `finish`."""
    C: tl.constexpr = shape.channels
    tile = tl.program_id(0)
    pixel, live = tile_rows(tile, pixels, shape)
    place = _place(pixel, live, height, width)
    for first in tl.range(0, C, BLOCK, disable_licm=True):
        column = block_from(first)
        total = zeros(column, shape)
        for tap in tl.static_range(9):
            seen, _ = _tap(rectified, C, place, tap // 3, tap % 3, column, shape)
            total += _tap_weight(depthwise, column, tap, shape) * seen
        write(convolved, pixel, live, column, C, C, total)
    tl.debug_barrier()
    for first in range(0, C, 2 * BLOCK):
        output = block_from(first, 2 * BLOCK)
        x = times(zeros(output, shape), stored, (convolved, pixel, live, C, C), (pointwise, C, C, C), output, shape)
        if mixed is not None:
            x = write(mixed, pixel, live, output, C, C, x)
        if tallies is None:
            _finish(x, summed, bn, out, pixel, live, output, shape)
        else:
            count = tl.minimum(pixels - tile * shape.rows, shape.rows)
            write_tally(tallies, tile, x, live, count, output, C, shape.epsilon)


@kernel
def finish(
    mixed: tl.tensor, summed: tl.tensor, bn: tl.tuple, out: tl.tensor, running: tl.tuple, counted: tl.tensor,
    pixels: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Also tracks the running statistics: as the last launch, only if all others have run."""
    C: tl.constexpr = shape.channels
    blocks = tl.cdiv(C, 2 * BLOCK)
    pixel, live = tile_rows(tl.program_id(0) // blocks, pixels, shape)
    column = block_from(tl.program_id(0) % blocks * (2 * BLOCK), 2 * BLOCK)
    _finish(read(mixed, pixel, live, column, C, C), summed, bn, out, pixel, live, column, shape)
    if len(running) > 0:  # noqa: SIM102
        if tl.program_id(0) == 0:
            track(running, bn, counted, C)


@kernel
def sum_for_norm(
    mixed: tl.tensor, bn: tl.tuple, dout: tl.tensor, gain_terms: tl.tensor, shift_terms: tl.tensor, programs: tl.int32,
    pixels: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Axis 1 of the grid is the block of columns, as in the next two."""
    C: tl.constexpr = shape.channels
    column = block_from(tl.program_id(1) * BLOCK)
    folded = batch_norm(bn, 0, column, C, shape.epsilon)
    along, plain = zeros(column, shape), zeros(column, shape)
    for tile in range(tl.program_id(0), tl.cdiv(pixels, shape.rows), programs):
        pixel, live = tile_rows(tile, pixels, shape)
        d = read(dout, pixel, live, column, C, C)
        along, plain = along + d * (read(mixed, pixel, live, column, C, C) - folded[0]), plain + d
    write_sum(gain_terms, tl.program_id(0), column, C, C, along * folded[1])
    write_sum(shift_terms, tl.program_id(0), column, C, C, plain)


@triton.jit
def _dmixed(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    C: tl.constexpr = shape.channels
    dout, mixed, bn, pixel, live = given[0]
    d, x = read(dout, pixel, live, column, C, C), read(mixed, pixel, live, column, C, C)
    return batch_norm_back(d, x, live, batch_norm(bn, 0, column, C, shape.epsilon), given[1], 0, column, C)


@kernel
def mix_back(
    convolved: tl.tensor, mixed: tl.tensor, pointwise: tl.tensor, bn: tl.tuple, sums: tl.tuple, dout: tl.tensor,
    dconvolved: tl.tensor, terms: tl.tensor, programs: tl.int32, pixels: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    C: tl.constexpr = shape.channels
    column = block_from(tl.program_id(1) * BLOCK)
    for tile in tl.range(tl.program_id(0), tl.cdiv(pixels, shape.rows), programs, disable_licm=True):
        pixel, live = tile_rows(tile, pixels, shape)
        given, x = ((dout, mixed, bn, pixel, live), sums), read(convolved, pixel, live, column, C, C)
        term = (own_term(terms, C * C), tile != tl.program_id(0), True)
        d = times_back(zeros(column, shape), _dmixed, given, (pointwise, C, C, C), x, column, term, shape)
        write(dconvolved, pixel, live, column, C, C, d)


@kernel
def convolve_back(
    summed: tl.tensor, depthwise: tl.tensor, dout: tl.tensor, dconvolved: tl.tensor, dsummed: tl.tensor,
    terms: tl.tensor, programs: tl.int32, pixels: tl.int32, height: tl.int32, width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    C: tl.constexpr = shape.channels
    column = block_from(tl.program_id(1) * BLOCK)
    zero = zeros(column, shape)
    dtaps = (zero, zero, zero, zero, zero, zero, zero, zero, zero)
    for tile in range(tl.program_id(0), tl.cdiv(pixels, shape.rows), programs):
        pixel, live = tile_rows(tile, pixels, shape)
        place, x = _place(pixel, live, height, width), read(summed, pixel, live, column, C, C)
        total, rectified, added = zero, silu(x), ()
        for tap in tl.static_range(9):
            d, _ = _tap(dconvolved, C, place, 2 - tap // 3, 2 - tap % 3, column, shape)
            total += _tap_weight(depthwise, column, tap, shape) * d
            added += (dtaps[tap] + rectified * d,)
        dtaps = added
        write(dsummed, pixel, live, column, C, C, read(dout, pixel, live, column, C, C) + total * silu_slope(x))
    for tap in tl.static_range(9):
        tl.store(own_term(terms, 9 * C) + 9 * column + tap, tl.sum(dtaps[tap], 0), exists(column, C))
