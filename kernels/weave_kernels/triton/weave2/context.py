"""From the scan's inputs to the context, which joins the sum of the levels: the scan, LayerNorm, the gate, out_proj.

A program takes whole chunks. `shape` is for their tokens, and `cells` for the same planes read in pairs of tokens.
"""

import triton
import triton.language as tl

from weave_kernels.triton.functions import silu, silu_slope
from weave_kernels.triton.norms import layer_norm, layer_norm_back, layer_norm_sums, row_moments
from weave_kernels.triton.tiles import BLOCK, block_from, own_term, read, stored, times, times_back, write, zeros
from weave_kernels.triton.weave2.description import CELLS, Shape, corners, kernel, over_corners, rows_of
from weave_kernels.triton.weave2.scan import scan, summarise


@triton.jit
def _gate_inputs(y_plane: tl.tuple, norm: tl.tuple, projected: tl.tensor, column: tl.tensor, shape: Shape) -> tl.tuple:
    normed = layer_norm(stored(y_plane, column, shape), norm, column, shape.scanned)
    return normed, read(projected + shape.scanned, y_plane[1], True, column, shape.scanned, shape.content)


@kernel
def add_context(
    projected: tl.tensor, steps: tl.tensor, states: tl.tensor, gain: tl.tensor, shift: tl.tensor, out_proj: tl.tensor,
    y: tl.tensor, gated: tl.tensor, summed: tl.tensor, rectified: tl.tensor, per_image: tl.int32, height: tl.int32,
    width: tl.int32, shape: Shape, for_scan: Shape, cells: Shape,
) -> None:  # fmt: skip
    """Completes `summed`, and leaves its SiLU in `rectified`."""
    C: tl.constexpr = shape.channels
    S: tl.constexpr = shape.scanned
    chunk = tl.program_id(0)
    for head in range(shape.heads):
        scan(projected, steps, states, y, (chunk, head, per_image), for_scan)
    tl.debug_barrier()
    token = rows_of(chunk, shape)
    y_plane = (y, token, True, S, S)
    mean, inverse = row_moments(stored, y_plane, S, shape.epsilon, shape)
    for first in range(0, S, BLOCK):
        column = block_from(first)
        normed, z = _gate_inputs(y_plane, (gain, shift, mean, inverse), projected, column, shape)
        write(gated, token, True, column, S, S, normed * silu(z))
    tl.debug_barrier()
    pixel, live, _ = corners(chunk, per_image, height, width)
    pairs = (gated, rows_of(chunk, cells), True, 2 * S, 2 * S)
    for first in range(0, C, BLOCK):
        output = block_from(first)
        x = read(summed, pixel, live, output, C, C)
        context = times(zeros(output, cells), stored, pairs, (out_proj, C, 2 * S, 2 * S), output, cells)
        x += tl.reshape(tl.broadcast_to(context[None, :, :], (4, CELLS, BLOCK)), (4 * CELLS, BLOCK))
        write(rectified, pixel, live, output, C, C, silu(write(summed, pixel, live, output, C, C, x)))


@triton.jit
def _dcontext(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    return over_corners(read(given[0], given[1], given[2], column, shape.channels, shape.channels))


@kernel
def context_back(
    projected: tl.tensor, steps: tl.tensor, gain: tl.tensor, shift: tl.tensor, out_proj: tl.tensor, y: tl.tensor,
    gated: tl.tensor, dsummed: tl.tensor, dy: tl.tensor, dprojected: tl.tensor, dstates: tl.tensor,
    gain_terms: tl.tensor, shift_terms: tl.tensor, proj_terms: tl.tensor, programs: tl.int32, chunks: tl.int32,
    per_image: tl.int32, height: tl.int32, width: tl.int32, shape: Shape, for_scan: Shape, cells: Shape,
) -> None:  # fmt: skip
    """Fills the gate's columns of `dprojected`. `dy` holds the gradient of `gated`, then of LayerNorm's output."""
    C: tl.constexpr = shape.channels
    S: tl.constexpr = shape.scanned
    for chunk in tl.range(tl.program_id(0), chunks, programs, disable_licm=True):
        pixel, live, _ = corners(chunk, per_image, height, width)
        cell, token = rows_of(chunk, cells), rows_of(chunk, shape)
        term = (own_term(proj_terms, 2 * C * S), chunk != tl.program_id(0), True)
        for first in tl.range(0, 2 * S, BLOCK, disable_licm=True):
            column = block_from(first)
            x, matrix = read(gated, cell, True, column, 2 * S, 2 * S), (out_proj, C, 2 * S, 2 * S)
            dx = times_back(zeros(column, cells), _dcontext, (dsummed, pixel, live), matrix, x, column, term, cells)
            write(dy, cell, True, column, 2 * S, 2 * S, dx)
        tl.debug_barrier()
        d_plane, y_plane = (dy, token, True, S, S), (y, token, True, S, S)
        mean, inverse = row_moments(stored, y_plane, S, shape.epsilon, shape)
        norm = (gain, shift, mean, inverse)
        for first in tl.range(0, S, BLOCK, disable_licm=True):
            column = block_from(first)
            normed, z = _gate_inputs(y_plane, norm, projected, column, shape)
            d = stored(d_plane, column, shape)
            write(dprojected + S, token, True, column, S, shape.content, d * normed * silu_slope(z))
            write(dy, token, True, column, S, S, d * silu(z))
        means = layer_norm_sums(d_plane, y_plane, norm, gain_terms, shift_terms, chunk, shape)
        for first in tl.range(0, S, BLOCK, disable_licm=True):
            column = block_from(first)
            write(dy, token, True, column, S, S, layer_norm_back(d_plane, y_plane, norm, means, column, shape))
        tl.debug_barrier()
        summarise(projected, steps, dy, dstates, chunk, for_scan)
