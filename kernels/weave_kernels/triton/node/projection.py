"""From in_proj's output to the scan's inputs: BatchNorm, the depthwise conv, SiLU, and the per-token projections.

Rows are tokens here, and `width` is the woven one.
"""

import triton
import triton.language as tl

from weave_kernels.triton.functions import silu, silu_slope
from weave_kernels.triton.node.tiles import (
    BLOCK,
    Shape,
    batch_norm,
    kernel,
    project_into,
    read,
    tile_rows,
    times,
    write,
    write_sum,
)


@triton.jit
def _locate(batch: tl.tensor, height: tl.tensor, width: tl.tensor, shape: Shape) -> tl.tuple:
    token, live = tile_rows(batch, height, width, shape)
    place = ((token // width % height).to(tl.int32), (token % width).to(tl.int32), height, width)
    return token, live, place, tl.arange(0, shape.padded_scanned)[None, :]


@triton.jit
def _neighbour(token: tl.tensor, live: tl.tensor, place: tl.tuple, tap: tl.constexpr) -> tl.tuple:
    y, x, height, width = place
    y, x = y + (tap // 3 - 1), x + (tap % 3 - 1)
    return token + (tap // 3 - 1) * width + (tap % 3 - 1), live & (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def _tap_weight(conv: tl.tensor, column: tl.tensor, tap: tl.constexpr, shape: Shape) -> tl.tensor:
    return tl.load(conv + 9 * column + tap, column < shape.scanned, 0.0).to(tl.float32)


@triton.jit
def _tap_input(entered: tl.tensor, norm: tl.tuple, at: tl.tuple, tap: tl.constexpr, shape: Shape) -> tl.tensor:
    token, live, place, column = at
    other, inside = _neighbour(token, live, place, tap)
    return tl.where(
        inside, (read(entered, 2 * other, inside, column, shape.scanned) - norm[0]) * norm[1] + norm[2], 0.0
    )


@triton.jit
def _convolve(
    entered: tl.tensor, norm: tl.tuple, conv: tl.tensor, bias: tl.tensor, at: tl.tuple, shape: Shape
) -> tl.tensor:
    total = read(bias, 0, True, at[3], shape.scanned)
    for tap in tl.static_range(9):
        total += _tap_weight(conv, at[3], tap, shape) * _tap_input(entered, norm, at, tap, shape)
    return total


@kernel
def project(
    entered: tl.tensor, in_bn: tl.tuple, conv: tl.tensor, bias: tl.tensor, token_proj: tl.tensor, dt_proj: tl.tensor,
    A_log: tl.tensor, u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor,
    batch: tl.int32, height: tl.int32, width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    at = _locate(batch, height, width, shape)
    token, live, _, column = at
    norm = batch_norm(in_bn, column, column < shape.scanned, shape.in_bn_epsilon)
    x = silu(_convolve(entered, norm, conv, bias, at, shape))
    write(u, token, live, column, shape.scanned, x)
    for k in tl.range(shape.scans, num_stages=1):
        weight, entry = token_proj + k * (shape.rank + 2 * shape.states) * shape.scanned, token * shape.scans + k
        low_rank = times(x, weight, shape.scanned, shape.scanned, tl.arange(0, 16)[None, :], shape.rank, shape)
        project_into(
            delta, entry, live, low_rank, dt_proj + k * shape.scanned * shape.rank, shape.rank, shape.scanned, shape
        )
        project_into(B, entry, live, x, weight + shape.rank * shape.scanned, shape.scanned, shape.states, shape)
        project_into(
            C, entry, live, x, weight + (shape.rank + shape.states) * shape.scanned, shape.scanned, shape.states, shape
        )
    if tl.program_id(0) == 0:  # Saves two launches.
        count: tl.constexpr = shape.scans * shape.scanned * shape.states
        for first in range(0, count, BLOCK * BLOCK):
            index = first + tl.arange(0, BLOCK * BLOCK)
            write(A, 0, True, index, count, -tl.exp(read(A_log, 0, True, index, count)))


@kernel
def activation_back(
    entered: tl.tensor, in_bn: tl.tuple, conv: tl.tensor, bias: tl.tensor, du: tl.tensor, du_per_scan: tl.tensor,
    dconv: tl.tensor, terms: tl.tensor, batch: tl.int32, height: tl.int32, width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """The gradient of the conv's output. `terms` is for its nine taps and its bias."""
    at = _locate(batch, height, width, shape)
    token, live, _, column = at
    norm = batch_norm(in_bn, column, column < shape.scanned, shape.in_bn_epsilon)
    d = read(du, token, live, column, shape.scanned)
    for k in tl.static_range(shape.scans):
        d += read(du_per_scan, token * shape.scans + k, live, column, shape.scanned)
    d *= silu_slope(_convolve(entered, norm, conv, bias, at, shape))
    for tap in range(9):
        write_sum(terms, tap, 10, column, shape.scanned, d * _tap_input(entered, norm, at, tap, shape))
    write_sum(terms, 9, 10, column, shape.scanned, d)
    write(dconv, token, live, column, shape.scanned, d)


@kernel
def convolve_back(
    dconv: tl.tensor,
    conv: tl.tensor,
    dentered: tl.tensor,
    batch: tl.int32,
    height: tl.int32,
    width: tl.int32,
    shape: Shape,
) -> None:
    """The gradient of the conv's input, into the first half of `dentered`."""
    token, live, place, column = _locate(batch, height, width, shape)
    total = tl.zeros((shape.rows, shape.padded_scanned), tl.float32)
    for tap in tl.static_range(9):
        other, inside = _neighbour(token, live, place, tap)
        total += _tap_weight(conv, column, 8 - tap, shape) * read(dconv, other, inside, column, shape.scanned)
    write(dentered, 2 * token, live, column, shape.scanned, total)
