"""The batch's means and variances, tallied from each tile while it is in cache.

A worker's tally is three rows: counts, means, and sums of squared deviations. Merging them as Chan et al. do loses no
digits to a large mean. The columns are three sets of the scanned channels: the scan's input, its gate, and out_proj's.
"""

from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.matrices import Matrix, add_to, below, blank, get, right_of
from weave_kernels.cpu.node.description import Node
from weave_kernels.cpu.simd import LANES, Vector, inline, splat, subroutine
from weave_kernels.cpu.tiles import store_some


@inline
def _merge(total: Matrix, column: int, count: Vector, mean: Vector, squares: Vector) -> None:
    seen, gap = get(total, 0, column), mean - get(total, 1, column)
    share = count / max(seen + count, 1.0)
    add_to(total, 0, column, count)
    add_to(total, 1, column, gap * share)
    add_to(total, 2, column, squares + gap * gap * seen * share)


@subroutine
def tally(node: Node, worker: int, first_set: int, x: Matrix, rows: int) -> None:
    """`rows` is even."""
    total = right_of(below(node.tallies, 3 * worker), first_set * node.pitch)
    for column in range(0, x.pitch, LANES):
        even = odd = splat(0.0)
        for row in range(0, rows, 2):
            even, odd = even + get(x, row, column), odd + get(x, row + 1, column)
        mean, even, odd = (even + odd) / rows, splat(0.0), splat(0.0)
        for row in range(0, rows, 2):
            first, second = get(x, row, column) - mean, get(x, row + 1, column) - mean
            even, odd = even + first * first, odd + second * second
        _merge(total, column, splat(rows), mean, even + odd)


@kernel
def settle(share: Share, node: Node, workers: int, first_set: int, last_set: int) -> None:
    """Fills `node.moments` for some of the sets. It has one item."""
    total, moments = blank(share.arena, 3, node.tallies.pitch), node.moments
    for index in range(first_set, last_set + 1):
        means = moments.in_mean + index * node.scanned if index < 2 else moments.out_mean
        variances = moments.in_variance + index * node.scanned if index < 2 else moments.out_variance
        for channel in range(0, node.scanned, LANES):
            column, count = index * node.pitch + channel, node.scanned - channel
            for worker in range(workers):
                own = below(node.tallies, 3 * worker)
                _merge(total, column, get(own, 0, column), get(own, 1, column), get(own, 2, column))
            store_some(means, channel, count, get(total, 1, column))
            store_some(variances, channel, count, get(total, 2, column) / get(total, 0, column))
