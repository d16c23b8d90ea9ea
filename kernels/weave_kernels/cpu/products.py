"""Products of small matrices. A layer's may round their factors to bfloat16, but the sums stay float32."""

from collections.abc import Callable
from typing import NamedTuple

from weave_kernels.cpu.bfloat16 import CAN_MULTIPLY, add_couple_products, couple_across, couple_along
from weave_kernels.cpu.launch import ceil_div
from weave_kernels.cpu.matrices import Matrix, below, blank, fetch, put, right_of
from weave_kernels.cpu.simd import LANES, Pointer, Vector, inline, load, load_pair, subroutine
from weave_kernels.cpu.tiles import load_some

_ROWS = 6  # of a panel
_OUTER_ROWS = 48  # that are rounded at a time for a gradient


def _panel(read: Callable[..., Vector], add: Callable[..., Vector]) -> Callable[..., None]:
    """The product for the columns that `read` loads, six rows at a time. The last row repeats, in place of a mask."""

    @subroutine
    def panel(out: Matrix, start: Matrix, a: Matrix, a_step: int, b: Matrix, rows: int, depth: int) -> None:
        for r0 in range(0, rows, _ROWS):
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
                s0, s1 = add(s0, column[r0 * a.pitch], factor), add(s1, column[r1 * a.pitch], factor)
                s2, s3 = add(s2, column[r2 * a.pitch], factor), add(s3, column[r3 * a.pitch], factor)
                s4, s5 = add(s4, column[r4 * a.pitch], factor), add(s5, column[r5 * a.pitch], factor)
            out.data[r0 * out.pitch], out.data[r1 * out.pitch], out.data[r2 * out.pitch] = s0, s1, s2
            out.data[r3 * out.pitch], out.data[r4 * out.pitch], out.data[r5 * out.pitch] = s3, s4, s5

    return panel


def _product(add: Callable[..., Vector]) -> Callable[..., None]:
    wide, narrow = _panel(load_pair, add), _panel(load, add)

    @subroutine
    def product(
        out: Matrix, start: Matrix, a: Matrix, a_step: int, b: Matrix, rows: int, depth: int, columns: int
    ) -> None:
        for column in range(0, columns, 2 * LANES):
            if column + LANES < columns:
                wide(right_of(out, column), right_of(start, column), a, a_step, right_of(b, column), rows, depth)
            else:
                narrow(right_of(out, column), right_of(start, column), a, a_step, right_of(b, column), rows, depth)

    return product


@inline
def _add_product(total: Vector, x: float, y: Vector) -> Vector:
    return total + x * y


_of_floats, _of_couples = _product(_add_product), _product(add_couple_products)


@inline
def multiply(out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int) -> None:
    """out = start + a b, for all of b's columns. `a` needs no padding; a `start` of pitch 0 is one row for all."""
    _of_floats(out, start, a, 1, b, rows, depth, b.pitch)


@inline
def add_outer_products(total: Matrix, a: Matrix, b: Matrix, rows: int, a_columns: int) -> None:
    """total += a^T b."""
    _of_floats(total, total, Matrix(a.data, 1), a.pitch, b, a_columns, rows, total.pitch)


@subroutine
def _couple_rows(target: Matrix, x: Matrix, rows: int, columns: int) -> None:
    for row in range(0, rows, 2):
        for column in range(0, columns, LANES):
            upper = load_some(x.data, row * x.pitch + column, columns - column)
            lower = load_some(x.data, (row + 1) * x.pitch + column, columns - column if row + 1 < rows else 0)
            put(target, row >> 1, column, couple_across(upper, lower))


@inline
def _couple_columns(target: Matrix, x: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, 2 * LANES):
            at, left = row * x.pitch + column, columns - column
            couples = couple_along(load_some(x.data, at, left), load_some(x.data, at + LANES, left - LANES))
            put(target, row, column >> 1, couples)


class Weight(NamedTuple):
    """A layer's matrix, as the right factor. If it is rounded, `inputs` has room for a panel of the left one."""

    matrix: Matrix
    depth: int
    inputs: Matrix


@subroutine
def weight(arena: Pointer, x: Matrix, depth: int, rounds: bool) -> Weight:
    """It takes the place of `x`."""
    if not (CAN_MULTIPLY and rounds):
        return Weight(x, depth, Matrix(x.data, 0))
    _couple_rows(x, x, depth, x.pitch)
    return Weight(x, depth, blank(arena, _ROWS, ceil_div(depth, 2)))


@subroutine
def apply(out: Matrix, start: Matrix, a: Matrix, layer: Weight, rows: int) -> None:
    """As `multiply`."""
    if not (CAN_MULTIPLY and layer.inputs.pitch):
        multiply(out, start, a, layer.matrix, rows, layer.depth)
        return
    for row in range(0, rows, _ROWS):
        count, depth, b = min(_ROWS, rows - row), ceil_div(layer.depth, 2), layer.matrix
        _couple_columns(layer.inputs, below(a, row), count, layer.depth)
        _of_couples(below(out, row), below(start, row), layer.inputs, 1, b, count, depth, b.pitch)


@inline
def apply_and_fetch(
    out: Matrix, start: Matrix, a: Matrix, layer: Weight, rows: int, upcoming: tuple[Matrix, ...], first: int
) -> None:
    """Also asks for as many rows of `upcoming`, from `first`, a few at a time: most of a long burst is dropped."""
    for row in range(0, rows, _ROWS):
        for x in upcoming:
            fetch(x, first + row, _ROWS)
        apply(below(out, row), below(start, row), below(a, row), layer, min(_ROWS, rows - row))


class WeightGradient(NamedTuple):
    """`total` has a row for each output. If the factors are rounded, the last two have room for them."""

    total: Matrix
    outputs: int
    douts: Matrix
    inputs: Matrix


@subroutine
def weight_gradient(arena: Pointer, total: Matrix, outputs: int, rounds: bool) -> WeightGradient:
    if not (CAN_MULTIPLY and rounds):
        return WeightGradient(total, outputs, Matrix(total.data, 0), Matrix(total.data, 0))
    douts, inputs = blank(arena, _OUTER_ROWS // 2, outputs), blank(arena, _OUTER_ROWS // 2, total.pitch)
    return WeightGradient(total, outputs, douts, inputs)


@subroutine
def accumulate(gradient: WeightGradient, dout: Matrix, x: Matrix, rows: int) -> None:
    """Adds the terms of these rows of the layer's input and of its output's gradient."""
    total, outputs, douts, inputs = gradient
    if not (CAN_MULTIPLY and inputs.pitch):
        add_outer_products(total, dout, x, rows, outputs)
        return
    for row in range(0, rows, _OUTER_ROWS):
        count = min(_OUTER_ROWS, rows - row)
        _couple_rows(douts, below(dout, row), count, outputs)
        _couple_rows(inputs, below(x, row), count, total.pitch)
        _of_couples(total, total, Matrix(douts.data, 1), douts.pitch, inputs, outputs, ceil_div(count, 2), total.pitch)
