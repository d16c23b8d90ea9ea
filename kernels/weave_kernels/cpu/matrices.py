"""Small matrices whose rows are padded with zeros to whole vectors: copies, products and sums."""

from collections.abc import Callable, Mapping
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
    load_pair,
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


def _panel(read: Callable[..., Vector]) -> Callable[..., None]:
    """The product for the columns that `read` loads, six rows at a time. The last row repeats, in place of a mask."""

    @subroutine
    def panel(out: Matrix, start: Matrix, a: Matrix, a_step: int, b: Matrix, rows: int, depth: int) -> None:
        for r0 in range(0, rows, 6):
            r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
            r4, r5 = min(r0 + 4, rows - 1), min(r0 + 5, rows - 1)
            s0, s1, s2 = (
                read(start.data, r0 * start.pitch),
                read(start.data, r1 * start.pitch),
                read(start.data, r2 * start.pitch),
            )
            s3, s4, s5 = (
                read(start.data, r3 * start.pitch),
                read(start.data, r4 * start.pitch),
                read(start.data, r5 * start.pitch),
            )
            for k in range(depth):
                factor, column = read(b.data, k * b.pitch), a.data + k * a_step
                s0, s1 = s0 + column[r0 * a.pitch] * factor, s1 + column[r1 * a.pitch] * factor
                s2, s3 = s2 + column[r2 * a.pitch] * factor, s3 + column[r3 * a.pitch] * factor
                s4, s5 = s4 + column[r4 * a.pitch] * factor, s5 + column[r5 * a.pitch] * factor
            out.data[r0 * out.pitch], out.data[r1 * out.pitch], out.data[r2 * out.pitch] = s0, s1, s2
            out.data[r3 * out.pitch], out.data[r4 * out.pitch], out.data[r5 * out.pitch] = s3, s4, s5

    return panel


_wide_panel, _narrow_panel = _panel(load_pair), _panel(load)


@subroutine
def _product(
    out: Matrix, start: Matrix, a: Matrix, a_step: int, b: Matrix, rows: int, depth: int, columns: int
) -> None:
    for column in range(0, columns, 2 * LANES):
        if column + LANES < columns:
            _wide_panel(right_of(out, column), right_of(start, column), a, a_step, right_of(b, column), rows, depth)
        else:
            _narrow_panel(right_of(out, column), right_of(start, column), a, a_step, right_of(b, column), rows, depth)


@inline
def multiply(out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int) -> None:
    """out = start + a b, for all of b's columns. `a` needs no padding; a `start` of pitch 0 is one row for all."""
    _product(out, start, a, 1, b, rows, depth, b.pitch)


@inline
def multiply_and_fetch(
    out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, upcoming: tuple[Matrix, ...], first: int
) -> None:
    """Also asks for as many rows of `upcoming`, from `first`, a few at a time: most of a long burst is dropped."""
    for row in range(0, rows, 6):
        for x in upcoming:
            fetch(x, first + row, 6)
        multiply(below(out, row), below(start, row), below(a, row), b, min(6, rows - row), depth)


@inline
def add_outer_products(total: Matrix, a: Matrix, b: Matrix, rows: int, a_columns: int) -> None:
    """total += a^T b: the gradient of a weight."""
    _product(total, total, Matrix(a.data, 1), a.pitch, b, a_columns, rows, total.pitch)
