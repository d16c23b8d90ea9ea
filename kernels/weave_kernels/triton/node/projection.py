"""From in_proj's output to the scan's inputs: BatchNorm, the depthwise conv, SiLU, and the per-token projections.

Rows are tokens here. `couplings` has each scan's B and then its C, and `low` its steps of low rank.
"""

import triton
import triton.language as tl

from weave_kernels.interface import NodeWeights
from weave_kernels.triton.functions import silu, silu_slope
from weave_kernels.triton.lanes import LANES
from weave_kernels.triton.node.resize import locate
from weave_kernels.triton.node.shape import Shape, kernel
from weave_kernels.triton.norms import batch_norm
from weave_kernels.triton.sums import add_up
from weave_kernels.triton.tiles import (
    BLOCK,
    block_from,
    exists,
    own_term,
    read,
    read_vector,
    stored,
    tile_rows,
    times,
    times_back,
    times_block,
    times_block_back,
    write,
    write_sum,
    zeros,
)


@triton.jit
def _place(token: tl.tensor, live: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    _, y, x = locate(token, height, 2 * width)
    return token, live, y, x, height, 2 * width


@triton.jit
def _tap(
    plane: tl.tensor, pitch: tl.constexpr, place: tl.tuple, line: tl.tensor, step: tl.constexpr, column: tl.tensor,
    shape: Shape,
) -> tl.tuple:  # fmt: skip
    """The plane at one of the 3x3 positions around each token, and where that is within the map."""
    token, live, y, x, height, width = place
    inside = live & (y + line >= 1) & (y + line <= height) & (x + step >= 1) & (x + step <= width)
    return read(plane, token + (line - 1) * width + (step - 1), inside, column, shape.scanned, pitch), inside


@triton.jit
def _tap_weight(conv: tl.tensor, column: tl.tensor, tap: tl.tensor, shape: Shape) -> tl.tensor:
    return tl.load(conv + 9 * column + tap, exists(column, shape.scanned), 0.0).to(tl.float32)


@triton.jit
def _convolve(
    entered: tl.tensor, folded: tl.tuple, w: NodeWeights, place: tl.tuple, column: tl.tensor, shape: Shape
) -> tl.tuple:
    """The conv's output, and its slopes along BatchNorm's gain and shift."""
    centred, ones = zeros(column, shape), zeros(column, shape)
    for line in tl.static_range(3):
        for step in tl.static_range(3):
            x, inside = _tap(entered, 2 * shape.scanned, place, line, step, column, shape)
            weight = _tap_weight(w.conv, column, 3 * line + step, shape) * inside.to(tl.float32)
            centred, ones = centred + weight * (x - folded[0]), ones + weight
    unit = centred * folded[1]
    return unit * folded[2] + ones * folded[3] + read_vector(w.conv_bias, column, shape.scanned), unit, ones


@triton.jit
def convolve_back(
    dconv: tl.tensor, conv: tl.tensor, token: tl.tensor, live: tl.tensor, column: tl.tensor, height: tl.tensor,
    width: tl.tensor, shape: Shape,
) -> tl.tensor:  # fmt: skip
    place, total = _place(token, live, height, width), zeros(column, shape)
    for line in tl.static_range(3):
        for step in tl.static_range(3):
            d, _ = _tap(dconv, shape.scanned, place, line, step, column, shape)
            total += _tap_weight(conv, column, 8 - 3 * line - step, shape) * d
    return total


@triton.jit
def _matrices(token_proj: tl.tensor, dt_proj: tl.tensor, scan: tl.tensor, shape: Shape) -> tl.tuple:
    """Where one scan's weights for `low`, for `couplings` and for delta start."""
    first = token_proj + scan * ((shape.rank + 2 * shape.states) * shape.scanned)
    return first, first + shape.rank * shape.scanned, dt_proj + scan * (shape.scanned * shape.rank)


@kernel
def project(
    entered: tl.tensor, w: NodeWeights, in_bn: tl.tuple, u: tl.tensor, low: tl.tensor, delta: tl.tensor,
    couplings: tl.tensor, sums: tl.tuple, programs: tl.int32, pixels: tl.int32, height: tl.int32, width: tl.int32,
    shape: Shape,
) -> None:  # fmt: skip
    """Given `sums`, the first `programs` add those up instead."""
    S: tl.constexpr = shape.scanned
    pairs: tl.constexpr = 2 * shape.states
    if tl.program_id(0) < programs:
        if len(sums) > 0:
            add_up(tl.program_id(0), sums)
    else:
        token, live = tile_rows(tl.program_id(0) - programs, 2 * pixels, shape)
        place, ranks = _place(token, live, height, width), block_from(0, shape.padded_rank)
        for first in tl.range(0, S, BLOCK, disable_licm=True):
            column = block_from(first)
            folded = batch_norm(in_bn, 0, column, S, shape.in_bn_epsilon)
            write(u, token, live, column, S, S, silu(_convolve(entered, folded, w, place, column, shape)[0]))
        tl.debug_barrier()
        for scan in range(shape.scans):
            to_low, to_couplings, to_delta = _matrices(w.token_proj, w.dt_proj, scan, shape)
            steps = times(zeros(ranks, shape), stored, (u, token, live, S, S), (to_low, shape.rank, S, S), ranks, shape)
            write(low + scan * shape.rank, token, live, ranks, shape.rank, shape.scans * shape.rank, steps)
            for first in range(0, S, BLOCK):
                output = block_from(first)
                x = times_block(
                    zeros(output, shape), steps, ranks, (to_delta, S, shape.rank, shape.rank), output, shape
                )
                write(delta + scan * S, token, live, output, S, shape.scans * S, x)
            for first in range(0, pairs, BLOCK):
                output = block_from(first)
                x = times(
                    zeros(output, shape), stored, (u, token, live, S, S), (to_couplings, pairs, S, S), output, shape
                )
                write(couplings + scan * pairs, token, live, output, pairs, shape.scans * pairs, x)


@triton.jit
def _dcouplings(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    """The scan leaves a term for each block of channels."""
    terms, scan, token, live = given
    blocks: tl.constexpr = (shape.scanned + LANES - 1) // LANES
    pairs: tl.constexpr = 2 * shape.states
    total = zeros(column, shape)
    for block in range(blocks):
        total += read(terms + (scan * blocks + block) * pairs, token, live, column, pairs, shape.scans * blocks * pairs)
    return total


@kernel
def project_back(
    entered: tl.tensor, w: NodeWeights, in_bn: tl.tuple, u: tl.tensor, low: tl.tensor, du: tl.tensor,
    ddelta: tl.tensor, dcouplings: tl.tensor, dconv: tl.tensor, terms: NodeWeights,
    programs: tl.int32, pixels: tl.int32, height: tl.int32, width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """As far as the conv's output, and its BatchNorm's weights. Axis 1 of the grid is the block of columns."""
    S: tl.constexpr = shape.scanned
    pairs: tl.constexpr = 2 * shape.states
    column, ranks = block_from(tl.program_id(1) * BLOCK), block_from(0, shape.padded_rank)
    token_terms = own_term(terms.token_proj, shape.scans * (shape.rank + pairs) * S)
    dt_terms = own_term(terms.dt_proj, shape.scans * S * shape.rank)
    for tile in tl.range(tl.program_id(0), tl.cdiv(2 * pixels, shape.rows), programs, disable_licm=True):
        token, live = tile_rows(tile, 2 * pixels, shape)
        x, d, again = read(u, token, live, column, S, S), zeros(column, shape), tile != tl.program_id(0)
        for scan in tl.range(shape.scans, disable_licm=True):
            to_low, to_couplings, to_delta = _matrices(w.token_proj, w.dt_proj, scan, shape)
            of_low, of_couplings, of_delta = _matrices(token_terms, dt_terms, scan, shape)
            d += read(du + scan * S, token, live, column, S, shape.scans * S)
            steps = read(low + scan * shape.rank, token, live, ranks, shape.rank, shape.scans * shape.rank)
            dsteps = times_back(
                zeros(ranks, shape), stored, (ddelta + scan * S, token, live, S, shape.scans * S),
                (to_delta, S, shape.rank, shape.rank), steps, ranks, (of_delta, again, tl.program_id(1) == 0), shape,
            )  # fmt: skip
            d = times_block_back(d, dsteps, ranks, (to_low, shape.rank, S, S), x, column, (of_low, again, True), shape)
            d = times_back(
                d, _dcouplings, (dcouplings, scan, token, live), (to_couplings, pairs, S, S), x, column,
                (of_couplings, again, True), shape,
            )  # fmt: skip
        write(dconv, token, live, column, S, S, d)  # And read back, so that the taps leave the products' layout.
        tl.debug_barrier()
        place, folded = _place(token, live, height, width), batch_norm(in_bn, 0, column, S, shape.in_bn_epsilon)
        convolved, unit, ones = _convolve(entered, folded, w, place, column, shape)
        d = read(dconv, token, live, column, S, S) * silu_slope(convolved)
        write(dconv, token, live, column, S, S, d)
        write_sum(terms.conv_bias, tile, column, S, S, d)
        write_sum(terms.in_bn_gain, tile, column, S, 2 * S, d * unit)
        write_sum(terms.in_bn_shift, tile, column, S, 2 * S, d * ones)
        for line in tl.static_range(3):
            for step in tl.static_range(3):
                seen, inside = _tap(entered, 2 * S, place, line, step, column, shape)
                seen = tl.where(inside, (seen - folded[0]) * (folded[1] * folded[2]) + folded[3], 0.0)
                term = terms.conv + tl.cast(tile, tl.int64) * (9 * S) + (9 * column + 3 * line + step)
                tl.store(term, tl.sum(d * seen, 0), exists(column, S))
