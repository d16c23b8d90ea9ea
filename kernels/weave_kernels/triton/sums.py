"""Sums over a batch. Each program leaves a row of terms, and `total` adds the rows up: atomics would not repeat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from weave_kernels.interface import ceil_div
from weave_kernels.triton.launch import Buffer, Plan

_TILE = tl.constexpr(4096)
_FEW_COLUMNS, _MANY_COLUMNS = tl.constexpr(8), tl.constexpr(64)
_LONG = tl.constexpr(2048)  # A tall sum of up to so many columns is split finely, so that it still has many programs.


class Sum(NamedTuple):
    terms: Buffer  # [rows, columns], float32
    rows: int
    columns: int
    target: Buffer  # [columns]


def new_sum(plan: Plan, rows: int, columns: int, target: Buffer) -> Sum:
    return Sum(plan.empty(rows * columns), rows, columns, target)


def describe_sums(sums: Sequence[Sum]) -> tuple[int, tuple[Any, ...]]:
    """The number of programs, and the argument of `add_up`."""
    programs, described = 0, list[Any]()
    for terms, rows, columns, target in sums:
        # Triton specialises the integers in a tuple, on being 1 and on being a multiple of 16. These are neither.
        described += [terms, target, 2 * programs + 3, 2 * rows + 3, 2 * columns + 3]
        is_tall = rows > _TILE.value // _MANY_COLUMNS.value and columns <= _LONG.value
        programs += ceil_div(columns, (_FEW_COLUMNS if is_tall else _MANY_COLUMNS).value)
    return programs, tuple(described)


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
    terms, target, first, rows, columns = sums[0], sums[1], sums[2], sums[3], sums[4]
    odd = 2 * program + 3
    for i in tl.static_range(5, len(sums), 5):
        if odd >= sums[i + 2]:
            terms, target, first, rows, columns = sums[i], sums[i + 1], sums[i + 2], sums[i + 3], sums[i + 4]
    block, rows, columns = (odd - first) // 2, rows // 2 - 1, columns // 2 - 1
    if rows > _TILE // _MANY_COLUMNS and columns <= _LONG:
        _add_columns(terms, target, rows, columns, block, _FEW_COLUMNS)
    else:
        _add_columns(terms, target, rows, columns, block, _MANY_COLUMNS)


@triton.jit
def total(sums: tl.tuple) -> None:
    add_up(tl.program_id(0), sums)
