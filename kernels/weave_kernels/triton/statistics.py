"""Plans a BatchNorm's passes over the whole batch, which under SyncBatchNorm spans a group of processes.

The messages are those of PyTorch's own SyncBatchNorm, so some processes may run the layers meanwhile.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from weave_kernels.interface import ceil_div
from weave_kernels.triton.launch import Buffer, Plan
from weave_kernels.triton.norms import SETTLED_COLUMNS, settle


def _named(group: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]


class Statistics:
    """`norm` is the gain, shift, mean and variance, and `counted` the batch's rows. `group` is a name, or empty."""

    def __init__(
        self, plan: Plan, norm: Sequence[Buffer], counted: Buffer, columns: int, epsilon: float, group: str
    ) -> None:
        self._plan, self._norm, self._counted = plan, norm, counted
        self._columns, self._epsilon, self._group = columns, epsilon, group

    def new_tallies(self, rows: int) -> Buffer:
        return self._plan.empty(rows * (2 * self._columns + 1))

    def measure(self, tallies: Buffer, rows: int, processes: int) -> None:
        """Fills the mean, the variance and the count."""
        plan, columns, epsilon = self._plan, self._columns, self._epsilon
        grid = (ceil_div(columns, SETTLED_COLUMNS.value),)
        if self._group:
            own, everyones = self.new_tallies(1), self.new_tallies(processes)
            parts = (own, own.part(columns), own.part(2 * columns))
            plan.launch(settle, grid, tallies, *parts, rows, columns, epsilon, True, num_warps=16)
            plan.call(self._gather, own, everyones)
            tallies, rows = everyones, processes
        plan.launch(settle, grid, tallies, *self._norm[2:], self._counted, rows, columns, epsilon, False, num_warps=16)

    def _gather(self, own: Tensor, everyones: Tensor) -> None:
        group = _named(self._group)
        if group._get_backend_name() == "gloo":
            dist.all_gather(list(everyones.view(-1, len(own))), own, group)
        else:
            dist.all_gather_into_tensor(everyones, own, group)

    def sums(self, dgain: Buffer, dshift: Buffer) -> tuple[Buffer, ...]:
        """For `batch_norm_back`, once this process's gradients are complete."""
        if self._group:
            both = self._plan.empty(2 * self._columns)
            self._plan.call(self._add_across, dgain, dshift, self._norm[3], both)
            dgain, dshift = both.part(self._columns), both
        return dgain, dshift, self._counted

    def _add_across(self, dgain: Tensor, dshift: Tensor, variance: Tensor, both: Tensor) -> None:
        deviation = (variance + self._epsilon).sqrt()
        dist.all_reduce(torch.cat((dshift, dgain * deviation), out=both), group=_named(self._group))
        both[self._columns :] /= deviation


def count_processes(group: str) -> int:
    return _named(group).size() if group else 1
