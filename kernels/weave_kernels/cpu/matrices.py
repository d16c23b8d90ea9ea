"""Small matrices whose rows are padded with zeros to whole vectors: copies and sums."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from weave_kernels.cpu.launch import round_up
from weave_kernels.cpu.memory import Address, workspace
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import (
    FLOATS_PER_LINE,
    LANES,
    Pointer,
    Vector,
    inline,
    load,
    prefetch,
    row_sums,
    subroutine,
)
from weave_kernels.cpu.tiles import add_some, copy, load_some, transpose


class Matrix(NamedTuple):
    data: Pointer
    pitch: int


NOWHERE = Matrix(None, 0)


def lay_out(shapes: Mapping[str, tuple[int, int]], block: Tensor | None = None) -> dict[str, Matrix]:
    """On the host: a matrix for each name's rows and pitch, one after the other in `block` or in the workspace."""
    total = sum([rows * pitch for rows, pitch in shapes.values()])
    block = workspace(total) if block is None else block
    if block.numel() < total:
        raise ValueError(f"{', '.join(shapes)} take {total} floats, but there is room for {block.numel()}")
    matrices, start = {}, 0
    for name, (rows, pitch) in shapes.items():
        matrices[name] = Matrix(Address(block, start, (start, start + rows * pitch)), pitch)
        start += rows * pitch
    return matrices


@inline
def below(x: Matrix, rows: int) -> Matrix:
    return Matrix(x.data + rows * x.pitch, x.pitch)


@inline
def right_of(x: Matrix, columns: int) -> Matrix:
    return Matrix(x.data + columns, x.pitch)


@inline
def in_pairs(x: Matrix) -> Matrix:
    """Two rows as one, which de-weaves tokens and joins their channels."""
    return Matrix(x.data, 2 * x.pitch)


@inline
def get(x: Matrix, row: int, column: int) -> Vector:
    return load(x.data, row * x.pitch + column)


@inline
def put(x: Matrix, row: int, column: int, value: Vector) -> None:
    x.data[row * x.pitch + column] = value


@inline
def add_to(x: Matrix, row: int, column: int, value: Vector) -> None:
    put(x, row, column, get(x, row, column) + value)


@subroutine
def fetch(x: Matrix, first: int, rows: int) -> None:
    """Starts bringing in rows for the next tile. The processor cannot guess them from reads that run down columns."""
    for offset in range(first * x.pitch, (first + rows) * x.pitch, FLOATS_PER_LINE):
        prefetch(x.data, offset)


@subroutine
def blank(arena: Pointer, rows: int, columns: int) -> Matrix:
    pitch = round_up(columns, LANES)
    return Matrix(zeros(arena, rows * pitch), pitch)


@subroutine
def copy_rows(target: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Needs no padding on either side."""
    if target.pitch == columns == source.pitch:
        rows, columns = 1, rows * columns
    for row in range(rows):
        copy(target.data + row * target.pitch, source.data + row * source.pitch, columns)


@subroutine
def add_rows(target: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Needs no padding either."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            value = load_some(source.data, row * source.pitch + column, columns - column)
            add_some(target.data, row * target.pitch + column, columns - column, value)


@subroutine
def padded(arena: Pointer, source: Pointer, rows: int, columns: int) -> Matrix:
    target = blank(arena, rows, columns)
    copy_rows(target, Matrix(source, columns), rows, columns)
    return target


@subroutine
def transposed(arena: Pointer, source: Pointer, rows: int, columns: int) -> Matrix:
    target = blank(arena, columns, rows)
    transpose(target.data, target.pitch, source, columns, rows, columns)
    return target


@subroutine
def unpad(target: Pointer, source: Matrix, rows: int, columns: int) -> None:
    copy_rows(Matrix(target, columns), source, rows, columns)


@subroutine
def add_column_sums(total: Matrix, x: Matrix, rows: int, columns: int) -> None:
    for column in range(0, columns, LANES):
        running = get(x, 0, column)
        for row in range(1, rows):
            running += get(x, row, column)
        add_to(total, 0, column, running)


@subroutine
def row_dots(dots: Pointer, x: Matrix, y: Matrix, rows: int, columns: int, factor: float, lanes: Pointer) -> None:
    """`factor` times each row's sum of x * y. `dots` has room for whole vectors, and `lanes` for a vector each."""
    for row in range(rows):
        lanes[row * LANES] = get(x, row, 0) * get(y, row, 0)
    for column in range(LANES, columns, LANES):
        for row in range(rows):
            lanes[row * LANES] = load(lanes, row * LANES) + get(x, row, column) * get(y, row, column)
    for row in range(0, rows, LANES):
        dots[row] = row_sums(lanes + row * LANES) * factor
