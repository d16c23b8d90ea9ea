"""Sums over a batch. Each program leaves a row of terms, and `total` adds the rows up: atomics would not repeat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from weave_kernels.interface import ceil_div
from weave_kernels.triton.launch import Buffer, Plan

_TILE = tl.constexpr(4096)
_FEW_COLUMNS, _MANY_COLUMNS = tl.constexpr(8), tl.constexpr(64)
_LONG = tl.constexpr(2048)  # A sum of up to so many columns is split finely, so that it still has many programs.


class Sum(NamedTuple):
    terms: Buffer  # [rows, columns], float32
    rows: int
    columns: int
    target: Buffer  # [columns]


def new_sum(plan: Plan, rows: int, columns: int, target: Buffer) -> Sum:
    return Sum(plan.empty(rows * columns), rows, columns, target)


def describe_sums(sums: Sequence[Sum]) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and the argument of `add_up`."""
    counts = [ceil_div(x.columns, (_FEW_COLUMNS if x.columns <= _LONG.value else _MANY_COLUMNS).value) for x in sums]
    # Triton specialises the integers in a tuple, on being 1 and on being a multiple of 16. `2 * rows + 1` is neither.
    return sum(counts), tuple(y for x in sums for y in (x.terms, x.target, 2 * x.rows + 1, tl.constexpr(x.columns)))


def add_all(plan: Plan, sums: Sequence[Sum]) -> None:
    programs, arguments = describe_sums(sums)
    plan.launch(total, (programs,), arguments)


@triton.jit
def _add_columns(
    terms: tl.tensor, target: tl.tensor, rows: tl.tensor, columns: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr
) -> None:
    column, row = block * WIDTH + tl.arange(0, WIDTH), tl.arange(0, _TILE // WIDTH)[:, None]
    found = tl.zeros((_TILE // WIDTH, WIDTH), tl.float32)
    for first in tl.range(0, rows, _TILE // WIDTH, num_stages=1):
        inside = (first + row < rows) & (column < columns)
        found += tl.load(terms + (first + row).to(tl.int64) * columns + column, inside, 0.0)
    tl.store(target + column, tl.sum(found, 0), column < columns)


@triton.jit
def add_up(program: tl.tensor, sums: tl.tuple) -> None:
    source, target, rows, count, block = sums[0], sums[1], sums[2], program * 0 + sums[3], program
    for i in tl.static_range(4, len(sums), 4):
        program -= tl.cdiv(sums[i - 1], _FEW_COLUMNS if sums[i - 1] <= _LONG else _MANY_COLUMNS)
        if program >= 0:
            source, target, rows, count, block = sums[i], sums[i + 1], sums[i + 2], program * 0 + sums[i + 3], program
    if count <= _LONG:
        _add_columns(source, target, rows // 2, count, block, _FEW_COLUMNS)
    else:
        _add_columns(source, target, rows // 2, count, block, _MANY_COLUMNS)


@triton.jit
def total(sums: tl.tuple) -> None:
    add_up(tl.program_id(0), sums)
