"""From the two maps to the scan's side of the node: resize, weight, SiLU, LayerNorm and in_proj.

A tile is of one half: 0 for the node's own level and 1 for the neighbour.
"""

import triton
import triton.language as tl

from weave_kernels import interface
from weave_kernels.interface import NodeWeights
from weave_kernels.triton.functions import silu, silu_slope
from weave_kernels.triton.node.projection import convolve_back
from weave_kernels.triton.node.resize import resized
from weave_kernels.triton.node.shape import Shape, kernel
from weave_kernels.triton.norms import (
    batch_norm,
    batch_norm_back,
    layer_norm,
    layer_norm_back,
    layer_norm_sums,
    row_moments,
    write_tally,
)
from weave_kernels.triton.tiles import (
    BLOCK,
    block_from,
    exists,
    own_term,
    read,
    tile_rows,
    times,
    times_back,
    write,
    zeros,
)

_WEIGHT_SUM_EPSILON = tl.constexpr(interface.WEIGHT_SUM_EPSILON)


@triton.jit
def _input_weights(learned: tl.tensor, half: tl.tensor) -> tl.tuple:
    """This half's and the other's, at least 0, and the inverse of their sum."""
    mine = tl.maximum(tl.load(learned + half).to(tl.float32), 0.0, tl.PropagateNan.ALL)
    other = tl.maximum(tl.load(learned + 1 - half).to(tl.float32), 0.0, tl.PropagateNan.ALL)
    return mine, other, 1 / (mine + other + _WEIGHT_SUM_EPSILON)


@triton.jit
def _read_half(maps: tl.tuple, at: tl.tuple, column: tl.tensor, resize: tl.constexpr, shape: Shape) -> tl.tuple:
    """`maps` is the two and their sizes. `resize` is "same", "bilinear" or "pool"."""
    pixel, live, half = at
    winner = zeros(column, shape).to(tl.int32)
    if half == 0:
        raw = read(maps[0], pixel, live, column, shape.channels, shape.channels)
    elif resize == "same":
        raw = read(maps[1], pixel, live, column, shape.channels, shape.channels)
    else:
        raw, winner = resized(maps[1], pixel, live, column, maps[2], resize == "pool", shape)
    return raw, winner


@triton.jit
def _activate(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    pixel, live, half = given[1]
    x, _ = _read_half(given[0], given[1], column, given[4], shape)
    if given[4] != "same":
        mine, _other, share = _input_weights(given[2], half)
        x = silu(mine * share * x)
    return write(given[3], 2 * pixel + half, live, column, shape.channels, shape.channels, x)


@triton.jit
def _normed(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    activated, token, live, norm = given
    return layer_norm(read(activated, token, live, column, shape.scanned, shape.channels), norm, column, shape.scanned)


@kernel
def enter(
    own: tl.tensor, neighbour: tl.tensor, w: NodeWeights, activated: tl.tensor, spreads: tl.tensor, entered: tl.tensor,
    tallies: tl.tensor, pixels: tl.int32, height: tl.int32, width: tl.int32, source_height: tl.int32,
    source_width: tl.int32, resize: tl.constexpr, shape: Shape,
) -> None:  # fmt: skip
    tile, half = tl.program_id(0) // 2, tl.program_id(0) % 2
    pixel, live = tile_rows(tile, pixels, shape)
    maps, token = (own, neighbour, (height, width, source_height, source_width)), 2 * pixel + half
    mean, inverse = row_moments(
        _activate,
        (maps, (pixel, live, half), w.input_weights, activated, resize),
        shape.channels,
        shape.norm_epsilon,
        shape,
    )
    tl.store(spreads + 2 * token.to(tl.int64), mean, live)
    tl.store(spreads + 2 * token.to(tl.int64) + 1, inverse, live)
    tl.debug_barrier()
    normed = (activated, token, live, (w.norm_gain, w.norm_shift, mean, inverse))
    outputs: tl.constexpr = 2 * shape.scanned
    for first in range(0, outputs, 2 * BLOCK):
        output = block_from(first, 2 * BLOCK)
        x = times(
            zeros(output, shape), _normed, normed, (w.in_proj, outputs, shape.scanned, shape.scanned), output, shape
        )
        x = write(entered, token, live, output, outputs, outputs, x)
        if tallies is not None:
            count = tl.minimum(pixels - tile * shape.rows, shape.rows)
            write_tally(tallies, tl.program_id(0), x, live, count, output, outputs, shape.in_bn_epsilon)


@triton.jit
def _dentered(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    """The gradient of the columns from `given[0]` on: the conv's input at 0, else the gate."""
    dconv, dgate, conv, entered, in_bn, token, live, height, width = given[1]
    if given[0] == 0:
        d = convolve_back(dconv, conv, token, live, column, height, width, shape)
    else:
        d = read(dgate, token, live, column, shape.scanned, shape.scanned)
    x = read(entered + given[0], token, live, column, shape.scanned, 2 * shape.scanned)
    folded = batch_norm(in_bn, given[0], column, shape.scanned, shape.in_bn_epsilon)
    return batch_norm_back(d, x, live, folded, given[2], given[0], column, shape.scanned)


@kernel
def enter_back(
    own: tl.tensor, neighbour: tl.tensor, w: NodeWeights, in_bn: tl.tuple, sums: tl.tuple, activated: tl.tensor,
    spreads: tl.tensor, entered: tl.tensor, dconv: tl.tensor, dgate: tl.tensor, dnormed: tl.tensor, down: tl.tensor,
    dresized: tl.tensor, winners: tl.tensor, terms: NodeWeights, programs: tl.int32, pixels: tl.int32,
    height: tl.int32, width: tl.int32, source_height: tl.int32, source_width: tl.int32, resize: tl.constexpr,
    shape: Shape,
) -> None:  # fmt: skip
    """`dnormed` comes with the passed columns' gradient, and gets that of the scanned ones."""
    tiles, maps = tl.cdiv(pixels, shape.rows), (own, neighbour, (height, width, source_height, source_width))
    square: tl.constexpr = shape.scanned * shape.scanned
    for index in tl.range(tl.program_id(0), 2 * tiles, programs, disable_licm=True):
        half = (index >= tiles) * 1
        pixel, live = tile_rows(index - half * tiles, pixels, shape)
        token = 2 * pixel + half
        spread = spreads + 2 * token.to(tl.int64)
        norm = (w.norm_gain, w.norm_shift, tl.load(spread, live, 0.0), tl.load(spread + 1, live, 0.0))
        given = (dconv, dgate, w.conv, entered, in_bn, token, live, height, width)
        for first in tl.range(0, shape.scanned, BLOCK, disable_licm=True):
            column = block_from(first)
            x, d = _normed((activated, token, live, norm), column, shape), zeros(column, shape)
            for part in tl.static_range(2):
                matrix = (w.in_proj + part * square, shape.scanned, shape.scanned, shape.scanned)
                term = (own_term(terms.in_proj, 2 * square) + part * square, index != tl.program_id(0), True)
                d = times_back(d, _dentered, (part * shape.scanned, given, sums), matrix, x, column, term, shape)
            write(dnormed, token, live, column, shape.scanned, shape.channels, d)
        d_plane = (dnormed, token, live, shape.channels, shape.channels)
        x_plane = (activated, token, live, shape.channels, shape.channels)
        means = layer_norm_sums(d_plane, x_plane, norm, terms.norm_gain, terms.norm_shift, index, shape)
        direct = tl.zeros((shape.rows, 1), tl.float32)
        if resize != "same":
            mine, other, share = _input_weights(w.input_weights, half)
        for first in tl.range(0, shape.channels, BLOCK, disable_licm=True):
            column = block_from(first)
            d = layer_norm_back(d_plane, x_plane, norm, means, column, shape)
            if resize != "same":
                raw, winner = _read_half(maps, (pixel, live, half), column, resize, shape)
                d *= silu_slope(mine * share * raw)
                direct += tl.sum(tl.where(exists(column, shape.channels), d * raw, 0.0), 1, keep_dims=True)
                d *= mine * share
                if resize == "pool":
                    write(winners, pixel, live & (half == 1), column, shape.channels, shape.channels, winner)
            if half == 0:
                write(down, pixel, live, column, shape.channels, shape.channels, d)
            else:
                write(dresized, pixel, live, column, shape.channels, shape.channels, d)
        if resize != "same":
            slope, pair = tl.sum(direct) * share * share, terms.input_weights + 2 * index
            tl.store(pair + half, tl.where(mine > 0, slope * (other + _WEIGHT_SUM_EPSILON), 0.0))
            tl.store(pair + 1 - half, tl.where(other > 0, -slope * mine, 0.0))
