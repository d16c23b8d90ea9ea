"""Planes of `[rows, columns]`, and products with them. A program takes a tile of rows, 32 columns at a time.

No program holds a whole row, so registers and shared memory are the same at every width. A *source* is a jitted
function `(given, column, shape)` that reads or computes a block of columns, with zeros in those that do not exist.
`shape` is a named tuple of compile-time facts, of which this module reads `rows` and `precision`.
"""

import torch
import triton
import triton.language as tl

from weave_kernels.triton.functions import below
from weave_kernels.triton.launch import capability

BLOCK = tl.constexpr(32)
_CONVOLUTIONS = torch.backends.cudnn.conv  # type: ignore[attr-defined]


def precision_of(storage: torch.dtype, device: int) -> str:
    """The products stand for convolutions, so in float32 they follow PyTorch's precision for those."""
    if capability(device) < 80:  # Triton uses no tensor cores there, so narrower operands would only cost registers.
        return "ieee"
    if storage is not torch.float32:
        return "fp16" if storage is torch.float16 else "bf16"
    return "tf32" if _CONVOLUTIONS.fp32_precision == "tf32" else "tf32x3"


@triton.jit
def tile_rows(tile: tl.tensor, count: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """A tile's rows, and which of them exist."""
    row = tile * shape.rows + tl.arange(0, shape.rows)[:, None]
    return row, row < count


@triton.jit
def block_from(first: tl.tensor, WIDTH: tl.constexpr = BLOCK) -> tl.tensor:
    """Four columns to a thread at every precision, or planes of two dtypes would meet through shared memory."""
    return first + tl.max_contiguous(tl.arange(0, WIDTH), 4)


@triton.jit
def exists(column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    return below(column, columns, column.shape[0])


@triton.jit
def read(
    plane: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, columns: tl.constexpr, pitch: tl.constexpr
) -> tl.tensor:
    return tl.load(plane + tl.cast(row, tl.int64) * pitch + column, live & exists(column, columns), 0.0).to(tl.float32)


@triton.jit
def write(
    plane: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, columns: tl.constexpr, pitch: tl.constexpr,
    x: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Gives x as it will be read."""
    rounded = x.to(plane.dtype.element_ty)
    tl.store(plane + tl.cast(row, tl.int64) * pitch + column, rounded, live & exists(column, columns))
    return rounded.to(tl.float32)


@triton.jit
def stored(given: tl.tuple, column: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """The source that is a plane."""
    return read(given[0], given[1], given[2], column, given[3], given[4])


@triton.jit
def read_vector(vector: tl.tensor, column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    return tl.load(vector + column, exists(column, columns), 0.0).to(tl.float32)


@triton.jit
def write_sum(
    terms: tl.tensor, tile: tl.tensor, column: tl.tensor, columns: tl.constexpr, pitch: tl.constexpr, x: tl.tensor
) -> None:
    """A tile's term of a sum over all rows; see `sums`."""
    write(terms, tile, True, column, columns, pitch, tl.sum(x, 0))


@triton.jit
def operand(x: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    if precision == "fp16":
        return x.to(tl.float16)
    elif precision == "bf16":
        return x.to(tl.bfloat16)
    elif precision == "tf32":
        # The tensor cores would truncate. Half a unit is added as a float, since as an integer it could turn NaN to 0.
        power = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        return ((x + power * 0.00048828125).to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
    else:
        return x


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision=precision)
    else:
        return tl.dot(a, b, total)


@triton.jit
def _block_of(matrix: tl.tuple, output: tl.tensor, column: tl.tensor) -> tl.tuple:
    """A matrix is `(weight, outputs, inputs, pitch)`, with a row for each output."""
    row = output[:, None]
    return row * matrix[3] + column, below(row, matrix[1], row.shape[0]) & exists(column, matrix[2])


@triton.jit
def times_block(
    total: tl.tensor, x: tl.tensor, column: tl.tensor, matrix: tl.tuple, output: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    """Adds what the inputs `column` give to the outputs `output`."""
    place, inside = _block_of(matrix, output, column)
    block = operand(tl.load(matrix[0] + place, inside, 0.0).to(tl.float32), shape.precision)
    return product(operand(x, shape.precision), tl.trans(block), total, shape.precision)


@triton.jit
def times(
    total: tl.tensor, source: tl.constexpr, given: tl.tuple, matrix: tl.tuple, output: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    for first in range(0, matrix[2], BLOCK):
        column = block_from(first)
        total = times_block(total, source(given, column, shape), column, matrix, output, shape)
    return total


@triton.jit
def times_block_back(
    dx: tl.tensor, d: tl.tensor, output: tl.tensor, matrix: tl.tuple, x: tl.tensor, column: tl.tensor,
    terms: tl.tuple, shape: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """Adds to the gradient of the inputs `column`, and to this program's term of the matrix's gradient.

    `terms` is that term, whether it has been written before, and whether to write it.
    """
    place, inside = _block_of(matrix, output, column)
    so_far = tl.load(terms[0] + place, inside & terms[1] & terms[2], 0.0)
    d = operand(d, shape.precision)
    block = operand(tl.load(matrix[0] + place, inside, 0.0).to(tl.float32), shape.precision)
    dx = product(d, block, dx, shape.precision)
    # The tensor cores' own sums truncate, which would add up over many tiles.
    term = product(tl.trans(d), operand(x, shape.precision), tl.zeros_like(so_far), shape.precision)
    tl.store(terms[0] + place, so_far + term, inside & terms[2])
    return dx


@triton.jit
def times_back(
    dx: tl.tensor, source: tl.constexpr, given: tl.tuple, matrix: tl.tuple, x: tl.tensor, column: tl.tensor,
    terms: tl.tuple, shape: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """The source gives the gradient of the outputs, with zeros in the rows that do not exist."""
    for first in range(0, matrix[1], BLOCK):
        output = block_from(first)
        dx = times_block_back(dx, source(given, output, shape), output, matrix, x, column, terms, shape)
    return dx


@triton.jit
def own_term(terms: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Of a matrix's gradient. A program takes many tiles, one in every `programs`, and has one term for all."""
    return terms + tl.program_id(0).to(tl.int64) * count


@triton.jit
def zeros(column: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return tl.zeros((shape.rows, column.shape[0]), tl.float32)
