"""From the two maps to the scan's side of the node: resize, weight, SiLU, LayerNorm and in_proj.

Axis 1 of the grid is 0 for the node's own level and 1 for the neighbour.
"""

import triton
import triton.language as tl

from weave_kernels import interface
from weave_kernels.triton.functions import silu, silu_slope
from weave_kernels.triton.node.resize import resized
from weave_kernels.triton.node.tiles import (
    Shape,
    kernel,
    project_into,
    read,
    standardise,
    standardise_back,
    tile_rows,
    write,
    write_sum,
)

_WEIGHT_SUM_EPSILON = tl.constexpr(interface.WEIGHT_SUM_EPSILON)


@triton.jit
def _read_half(
    own: tl.tensor, neighbour: tl.tensor, input_weights: tl.tensor, pixel: tl.tensor, live: tl.tensor, sizes: tl.tuple,
    pools: tl.constexpr, shape: Shape,
) -> tl.tuple:  # fmt: skip
    column = tl.arange(0, shape.padded_channels)[None, :]
    winner = tl.zeros((shape.rows, shape.padded_channels), tl.int32)
    if tl.program_id(1) == 0:
        raw = read(own, pixel, live, column, shape.channels)
    elif input_weights is None:
        raw = read(neighbour, pixel, live, column, shape.channels)
    else:
        raw, winner = resized(neighbour, pixel, live, sizes, pools, shape)
    x, weight = raw, 1.0
    if input_weights is not None:
        first = tl.maximum(tl.load(input_weights).to(tl.float32), 0.0, tl.PropagateNan.ALL)
        second = tl.maximum(tl.load(input_weights + 1).to(tl.float32), 0.0, tl.PropagateNan.ALL)
        weight = tl.where(tl.program_id(1) == 0, first, second) / (first + second + _WEIGHT_SUM_EPSILON)
        x = silu(weight * raw)
    unit, scale = standardise(x, column, shape.channels, shape.norm_epsilon)
    return column, raw, winner, weight, unit, scale


@kernel
def enter(
    own: tl.tensor, neighbour: tl.tensor, input_weights: tl.tensor, gain: tl.tensor, shift: tl.tensor,
    in_proj: tl.tensor, entered: tl.tensor, passed: tl.tensor,
    batch: tl.int32, height: tl.int32, width: tl.int32, source_height: tl.int32, source_width: tl.int32,
    pools: tl.constexpr, shape: Shape,
) -> None:  # fmt: skip
    pixel, live = tile_rows(batch, height, width, shape)
    sizes, token = (height, width, source_height, source_width), 2 * pixel + tl.program_id(1)
    column, _, _, _, unit, _ = _read_half(own, neighbour, input_weights, pixel, live, sizes, pools, shape)
    normed = unit * read(gain, 0, True, column, shape.channels) + read(shift, 0, True, column, shape.channels)
    if shape.channels > shape.scanned:
        write(passed, token, live, column - shape.scanned, shape.channels - shape.scanned, normed)
    project_into(entered, token, live, normed, in_proj, shape.scanned, 2 * shape.scanned, shape)


@kernel
def enter_back(
    own: tl.tensor, neighbour: tl.tensor, input_weights: tl.tensor, gain: tl.tensor, shift: tl.tensor,
    dscanned: tl.tensor, dpassed: tl.tensor, scanned: tl.tensor, down: tl.tensor, dresized: tl.tensor,
    winners: tl.tensor, terms: tl.tensor,
    batch: tl.int32, height: tl.int32, width: tl.int32, source_height: tl.int32, source_width: tl.int32,
    pools: tl.constexpr, shape: Shape,
) -> None:  # fmt: skip
    """Also recomputes `scanned`, in_proj's input. `terms` is for the gain, the shift and the weight, of each half."""
    pixel, live = tile_rows(batch, height, width, shape)
    sizes, half = (height, width, source_height, source_width), tl.program_id(1)
    column, raw, winner, weight, unit, scale = _read_half(
        own, neighbour, input_weights, pixel, live, sizes, pools, shape
    )
    token, gains = 2 * pixel + half, read(gain, 0, True, column, shape.channels)
    write(scanned, token, live, column, shape.scanned, unit * gains + read(shift, 0, True, column, shape.channels))
    dnormed = read(dscanned, token, live, column, shape.scanned)
    if shape.channels > shape.scanned:
        dnormed += read(dpassed, token, live, column - shape.scanned, shape.channels - shape.scanned)
    d = standardise_back(dnormed * gains, unit, scale, shape.channels)
    if input_weights is not None:
        d *= silu_slope(weight * raw)
    terms += half * 3 * shape.channels
    write_sum(terms, 0, 6, column, shape.channels, dnormed * unit)
    write_sum(terms, 1, 6, column, shape.channels, dnormed)
    write_sum(terms, 2, 6, column, shape.channels, d * raw)
    write(down if half == 0 else dresized, pixel, live, column, shape.channels, d * weight)
    if pools:
        write(winners, pixel, live & (half == 1), column, shape.channels, winner)
