"""The batch's means and variances, tallied from each tile while it is in cache.

A worker's tally is three rows: counts, means, and sums of squared deviations. Merging them as Chan et al. do loses no
digits to a large mean.
"""

from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.matrices import Matrix, add_to, below, blank, get, right_of
from weave_kernels.cpu.memory import Address, empty
from weave_kernels.cpu.simd import LANES, Pointer, Vector, inline, splat, subroutine
from weave_kernels.cpu.tiles import store_some


@inline
def _merge(total: Matrix, column: int, count: Vector, mean: Vector, squares: Vector) -> None:
    seen, gap = get(total, 0, column), mean - get(total, 1, column)
    share = count / max(seen + count, 1.0)
    add_to(total, 0, column, count)
    add_to(total, 1, column, gap * share)
    add_to(total, 2, column, squares + gap * gap * seen * share)


def blank_tallies(workers: int, pitch: int) -> Matrix:
    return Matrix(Address(empty(3 * workers, pitch).zero_()), pitch)


@subroutine
def tally(tallies: Matrix, worker: int, x: Matrix, rows: int) -> None:
    total, last, is_odd = below(tallies, 3 * worker), rows - 1, splat(rows % 2)
    for column in range(0, x.pitch, LANES):
        even, odd = get(x, last, column) * is_odd, splat(0.0)
        for row in range(0, last, 2):
            even, odd = even + get(x, row, column), odd + get(x, row + 1, column)
        mean = (even + odd) / rows
        even, odd = (get(x, last, column) - mean) * (get(x, last, column) - mean) * is_odd, splat(0.0)
        for row in range(0, last, 2):
            first, second = get(x, row, column) - mean, get(x, row + 1, column) - mean
            even, odd = even + first * first, odd + second * second
        _merge(total, column, splat(rows), mean, even + odd)


@kernel
def settle(share: Share, tallies: Matrix, workers: int, channels: int, means: Pointer, variances: Pointer) -> None:
    """An item is a set of `channels`, which is padded to whole vectors in the tallies and not in the results."""
    for index in range(share.first, share.stop):
        total = blank(share.arena, 3, channels)
        for column in range(0, channels, LANES):
            for worker in range(workers):
                own = right_of(below(tallies, 3 * worker), index * total.pitch)
                _merge(total, column, get(own, 0, column), get(own, 1, column), get(own, 2, column))
            place, count = index * channels + column, channels - column
            store_some(means, place, count, get(total, 1, column))
            store_some(variances, place, count, get(total, 2, column) / get(total, 0, column))
