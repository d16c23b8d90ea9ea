"""What the node's kernels share. A program holds whole rows of channels for a tile of pixels or of tokens.

Pixel p is the tokens 2p, from the node's own level, and 2p + 1, from the neighbour. All tensors are contiguous.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

BLOCK = tl.constexpr(32)  # Weights are read this many outputs at a time, to fit any GPU's shared memory.

kernel = triton.jit(do_not_specialize=["batch", "height", "width", "source_height", "source_width"])


class Shape(NamedTuple):
    """Compile-time facts. Each field is a `tl.constexpr`."""

    rows: Any  # Of a tile.
    channels: Any
    padded_channels: Any
    scanned: Any
    padded_scanned: Any
    scans: Any
    states: Any
    rank: Any
    precision: Any
    norm_epsilon: Any
    in_bn_epsilon: Any
    out_norm_epsilon: Any
    out_bn_epsilon: Any


@triton.jit
def tile_rows(batch: tl.tensor, height: tl.tensor, width: tl.tensor, shape: Shape) -> tl.tuple:
    """This program's rows, counted through the batch, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * shape.rows + tl.arange(0, shape.rows)[:, None]
    return row, row < batch.to(tl.int64) * height * width


@triton.jit
def read(table: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    return tl.load(table + row * columns + column, live & (column >= 0) & (column < columns), 0.0).to(tl.float32)


@triton.jit
def write(
    table: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, columns: tl.constexpr, x: tl.tensor
) -> None:
    tl.store(table + row * columns + column, x, live & (column >= 0) & (column < columns))


@triton.jit
def write_sum(
    terms: tl.tensor, slot: tl.constexpr, slots: tl.constexpr, column: tl.tensor, columns: tl.constexpr, x: tl.tensor
) -> None:
    """This program's term of a sum over all rows, into `[programs, slots, columns]`: atomics would not repeat."""
    write(terms, tl.program_id(0).to(tl.int64) * slots + slot, True, column, columns, tl.sum(x, 0, keep_dims=True))


@triton.jit
def times(
    x: tl.tensor,
    weight: tl.tensor,
    pitch: tl.constexpr,
    inputs: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    shape: Shape,
) -> tl.tensor:
    """x times the transpose of a block of `weight`: its rows `output`, and its first `inputs` columns."""
    inner = tl.arange(0, x.shape[1])[:, None]
    block = tl.load(weight + output * pitch + inner, (inner < inputs) & (output < outputs), 0.0)
    return tl.dot(x, block.to(tl.float32), input_precision=shape.precision)


@triton.jit
def project_into(
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    shape: Shape,
) -> None:
    for first in tl.range(0, outputs, BLOCK, num_stages=1):
        output = first + tl.arange(0, BLOCK)[None, :]
        write(out, row, live, output, outputs, times(x, weight, inputs, inputs, output, outputs, shape))


@triton.jit
def standardise(x: tl.tensor, column: tl.tensor, columns: tl.constexpr, epsilon: tl.constexpr) -> tl.tuple:
    """Rows at mean 0 and variance 1, and their inverse deviations. The padding must be zero, and stays so."""
    centred = tl.where(column < columns, x - tl.sum(x, 1, keep_dims=True) / columns, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / columns + epsilon)
    return centred * scale, scale


@triton.jit
def standardise_back(dunit: tl.tensor, unit: tl.tensor, scale: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    return scale * (
        dunit - (tl.sum(dunit, 1, keep_dims=True) + unit * tl.sum(dunit * unit, 1, keep_dims=True)) / columns
    )


@triton.jit
def batch_norm(norm: tl.tuple, column: tl.tensor, real: tl.tensor, epsilon: tl.constexpr) -> tl.tuple:
    """From the gain, shift, mean and variance to `(x - mean) * scale + shift`, anew at every call."""
    gain, shift = tl.load(norm[0] + column, real, 0.0), tl.load(norm[1] + column, real, 0.0)
    mean, variance = tl.load(norm[2] + column, real, 0.0), tl.load(norm[3] + column, real, 1.0)
    return mean.to(tl.float32), gain.to(tl.float32) * tl.rsqrt(variance.to(tl.float32) + epsilon), shift.to(tl.float32)
