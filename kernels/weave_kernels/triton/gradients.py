"""The gradients of a node's weights: each program of a kernel writes a term, and `sums` adds them up."""

from typing import Any

from weave_kernels.interface import ceil_div
from weave_kernels.tables import counts_of
from weave_kernels.triton.launch import Buffer, Plan
from weave_kernels.triton.sums import Sum, new_sum

_PROGRAMS = 1024  # Of a kernel that sums a matrix's gradient. Each has a term of its own.
_MOST_TERMS = 2**25  # Floats, of one such gradient.


class Gradients:
    """Of the weights. `terms` is what the kernels fill, and each stage ends by adding up those that it has filled."""

    def __init__(self, plan: Plan, table: Any, sizes: Any, joined: Buffer) -> None:
        self._plan, self._table = plan, table
        self._counts = dict(zip(table._fields, counts_of(table, sizes), strict=True))
        self.totals, first = dict[str, Buffer](), 0
        for name, count in self._counts.items():
            self.totals[name], first = joined.part(first, count), first + count
        self._sums: dict[str, Sum] = {}

    def of_vectors(self, tiles: int, *names: str) -> None:
        self._sums |= {name: new_sum(self._plan, tiles, self._counts[name], self.totals[name]) for name in names}

    def of_matrices(self, tiles: int, splits: int, *names: str) -> int:
        """Gives the number of programs that share the tiles, if `splits` of them share each tile's columns."""
        programs = max(1, min(tiles, _PROGRAMS // splits, _MOST_TERMS // max(self._counts[name] for name in names)))
        programs = ceil_div(tiles, ceil_div(tiles, programs))
        self.of_vectors(programs, *names)
        return programs

    @property
    def terms(self) -> Any:
        return self._table._make(self._sums[x].terms if x in self._sums else None for x in self._counts)

    def filled(self) -> list[Sum]:
        sums, self._sums = [each for each in self._sums.values() if each.columns], {}
        return sums
