"""The scan on the GPU: plans the kernels of `chunks`, on 16 states at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from weave_kernels.interface import ScanInputs, ceil_div
from weave_kernels.triton.chunks import CARRIED_STATES, Layout, carry, differentiate, replay, summarise
from weave_kernels.triton.lanes import LANES, STATES_IN_A_LANE
from weave_kernels.triton.launch import Buffer, Plan, planned
from weave_kernels.triton.layout import as_rows, deliver, writable
from weave_kernels.triton.sums import Sum, add_all, new_sum

_STATES_AT_ONCE = 16
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 128
_WARPS_TO_FILL_A_GPU = 8192
_OPTIONS: dict[str, Any] = {"num_warps": 1}


class ScanSizes(NamedTuple):
    batch: int
    height: int
    width: int
    groups: int
    channels: int
    states: int
    directions: int
    softplus: bool
    u_groups: int
    dy_groups: int
    pitch: int  # Of B, C and their gradients.
    logarithmic: bool = False  # A is given as log(-A).


class Scan:
    """Adds a scan's launches to a plan. `inputs` are u, delta, A, B, C, skip and bias; a chunk has `steps` tokens."""

    def __init__(self, plan: Plan, sizes: ScanSizes, inputs: Sequence[Buffer], steps: int | None = None) -> None:
        self.plan, self.sizes, self.inputs = plan, sizes, inputs
        self.blocks, length = ceil_div(sizes.channels, LANES.value), sizes.height * sizes.width
        warps, self._lines = sizes.batch * sizes.groups * self.blocks, sizes.batch * sizes.groups * sizes.channels
        steps = steps or min(max(length * warps // _WARPS_TO_FILL_A_GPU // 4 * 4, _SHORTEST_CHUNK), _LONGEST_CHUNK)
        self._chunks = ceil_div(length, steps)
        self._grid, self._counts = (warps * self._chunks,), (sizes.height, sizes.width, steps, self._chunks)
        self._elapsed, self._per_state = plan.empty(self._lines * self._chunks), self._lines * (self._chunks + 1)

    def _new_states(self) -> Buffer:
        return self.plan.empty(self._per_state * min(self.sizes.states, _STATES_AT_ONCE))

    def _passes(self) -> Iterator[tuple[int, tuple[Buffer, ...], Layout]]:
        """The output is a sum over the states, so each further pass adds to it."""
        sizes, (u, delta, A, B, C, skip, bias) = self.sizes, self.inputs
        for first in range(0, sizes.states, _STATES_AT_ONCE):
            states = min(sizes.states - first, _STATES_AT_ONCE)
            team = triton.next_power_of_2(ceil_div(states, STATES_IN_A_LANE.value))
            facts = sizes._asdict() | {"all_states": sizes.states, "states": states, "team": team}
            facts |= {"blocks": self.blocks, "adds": first > 0}
            layout = Layout(*[tl.constexpr(facts[name]) for name in Layout._fields])
            yield first, (u, delta, A.part(first), B.part(first), C.part(first), skip, bias), layout

    def _find_states(self, inputs: Sequence[Buffer], layout: Layout, **given: Buffer | None) -> None:
        u, delta, A, B, C, _, bias = inputs
        dy, states, dstates, last, dlast = map(given.get, ("dy", "states", "dstates", "last", "dlast"))
        tables = (states, dstates, self._elapsed)
        self.plan.launch(summarise, self._grid, u, delta, A, B, C, bias, dy, *tables, *self._counts, layout, **_OPTIONS)
        grid = (self._lines, ceil_div(layout.states.value, CARRIED_STATES.value), 2 if states and dstates else 1)
        self.plan.launch(carry, grid, A, *tables, last, dlast, self._chunks, layout, **_OPTIONS)

    def forward(self, y: Buffer, last: Buffer | None = None, kept: Buffer | None = None) -> None:
        """`kept` takes the states between the chunks, which saves `backward` from finding them again."""
        states = kept or self._new_states()
        for first, inputs, layout in self._passes():
            own = states.part(first * self._per_state) if kept else states
            self._find_states(inputs, layout, states=own, last=last and last.part(first))
            self.plan.launch(replay, self._grid, *inputs, own, y, *self._counts, layout, **_OPTIONS)

    def backward(
        self, dy: Buffer, gradients: Sequence[Buffer], dlast: Buffer | None = None, kept: Buffer | None = None
    ) -> list[Sum]:
        """dB and dC get a row for each block of channels, and ddelta is float32. The sums are still to be added."""
        plan, sizes, (du, ddelta, dA, dB, dC, dskip, dbias) = self.plan, self.sizes, gradients
        rows, columns = sizes.batch * self._chunks, sizes.groups * sizes.channels
        sums = [new_sum(plan, rows, columns * n, x) for n, x in ((sizes.states, dA), (1, dskip), (1, dbias))]
        states, dstates = kept or self._new_states(), self._new_states()
        later_pending = plan.empty(self._lines * sizes.height * sizes.width if sizes.states > _STATES_AT_ONCE else 0)
        for first, inputs, layout in self._passes():
            own = states.part(first * self._per_state) if kept else states
            self._find_states(
                inputs, layout, dy=dy, states=None if kept else own, dstates=dstates, dlast=dlast and dlast.part(first)
            )
            plan.launch(
                differentiate, self._grid, *inputs, dy, own, dstates, later_pending if first else ddelta, du, ddelta,
                sums[0].terms.part(first), dB.part(first), dC.part(first), sums[1].terms, sums[2].terms,
                *self._counts, layout, **_OPTIONS,
            )  # fmt: skip
        return sums


@planned
def _forward(plan: Plan, buffers: Sequence[Buffer], sizes: ScanSizes) -> None:
    Scan(plan, sizes, buffers[:7]).forward(*buffers[7:])


@planned
def _backward(plan: Plan, buffers: Sequence[Buffer], sizes: ScanSizes) -> None:
    scan, (dy, dlast, du, ddelta, dA, dB, dC, dskip, dbias) = Scan(plan, sizes, buffers[:7]), buffers[7:]
    count = sizes.batch * sizes.height * sizes.width * sizes.groups * scan.blocks * sizes.states
    per_block = [x if scan.blocks == 1 else plan.empty(count) for x in (dB, dC)]
    add_all(plan, scan.backward(dy, (du, ddelta, dA, *per_block, dskip, dbias), dlast))
    for terms, total in zip(per_block, (dB, dC), strict=True):
        if terms is not total:
            plan.call(_add_blocks, terms, total, scan.blocks, sizes.states)


def _add_blocks(terms: Tensor, total: Tensor, blocks: int, states: int) -> None:
    torch.sum(terms.view(-1, blocks, states), 1, out=total.view(-1, states))


def _as_the_kernels_read(inputs: ScanInputs) -> tuple[tuple[Tensor, ...], ScanSizes]:
    u, delta, A, B, C, skip, bias, softplus, directions = inputs
    u, states = as_rows(u.narrow(3, 0, 1) if u.stride(3) == 0 else u), A.shape[2]
    batch, height, width, groups, channels = delta.shape
    sizes = ScanSizes(batch, height, width, groups, channels, states, directions, softplus, u.shape[3], groups, states)
    return (u, as_rows(delta), A.contiguous(), as_rows(B), as_rows(C), skip.contiguous(), bias.contiguous()), sizes


def scan_forward(inputs: ScanInputs, y: Tensor, last: Tensor) -> None:
    (tensors, sizes), written = _as_the_kernels_read(inputs), writable(y)
    _forward((*tensors, written, last), sizes)
    deliver(y, written)


def scan_backward(inputs: ScanInputs, dy: Tensor, dlast: Tensor, gradients: Sequence[Tensor]) -> None:
    (tensors, sizes), written = _as_the_kernels_read(inputs), [writable(x) for x in gradients]
    _backward((*tensors, as_rows(dy), dlast.contiguous(), *written), sizes)
    for gradient, value in zip(gradients, written, strict=True):
        deliver(gradient, value)
