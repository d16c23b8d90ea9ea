"""The scan on the GPU: launches the kernels of `chunks`, on 16 states at a time."""

from collections.abc import Iterator, Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from weave_kernels.interface import ScanInputs
from weave_kernels.triton.chunks import LANES, Layout, carry, differentiate, replay, summarise
from weave_kernels.triton.layout import as_rows, deliver, writable

_STATES_AT_ONCE = 16
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 128
_WARPS_TO_FILL_A_GPU = 4096


@cache
def _layout(groups: int, channels: int, states: int, *rest: int) -> Layout:
    return Layout(*map(tl.constexpr, (groups, channels, states, max(4, triton.next_power_of_2(states)), *rest)))


class _Pass:
    """One run of the kernels over up to 16 states."""

    def __init__(self, inputs: ScanInputs) -> None:
        self.inputs = inputs
        batch, height, width, groups, channels = inputs.delta.shape
        states = inputs.A.shape[2]
        self.blocks = -(-channels // LANES.value)
        rows = batch * groups * self.blocks
        steps = min(max(height * width * rows // _WARPS_TO_FILL_A_GPU // 4 * 4, _SHORTEST_CHUNK), _LONGEST_CHUNK)
        self.chunks = -(-height * width // steps)
        self.grid = (rows * self.chunks,)
        self.layout = _layout(groups, channels, states, inputs.directions, inputs.softplus, inputs.u.shape[3])
        self.sizes = (height, width, steps, self.chunks, self.layout)
        self.states = inputs.u.new_empty((batch, groups, self.chunks + 1, channels, states), dtype=torch.float32)
        self.elapsed = self.states.new_empty((batch, groups, self.chunks, channels))

    def _find_states(
        self, last: Tensor | None, dy: Tensor | None, dlast: Tensor | None, dstates: Tensor | None
    ) -> None:
        u, delta, A, B, C, _, bias = self.inputs.tensors
        summarise[self.grid](u, delta, A, B, C, bias, dy, self.states, dstates, self.elapsed, *self.sizes, num_warps=1)
        grid = (self.elapsed.numel() // self.chunks, 1 if dy is None else 2)
        carry[grid](A, self.states, dstates, self.elapsed, last, dlast, self.chunks, self.layout, num_warps=1)

    def forward(self, y: Tensor, last: Tensor) -> None:
        self._find_states(last, None, None, None)
        replay[self.grid](*self.inputs.tensors, self.states, y, *self.sizes, num_warps=1)

    def backward(self, dy: Tensor, dlast: Tensor, gradients: Sequence[Tensor]) -> None:
        du, ddelta, dA, dB, dC, dskip, dbias = gradients
        dstates, skip_terms, bias_terms = map(torch.empty_like, (self.states, self.elapsed, self.elapsed))
        self._find_states(None, dy, dlast, dstates)
        per_block = [x if self.blocks == 1 else x.new_empty((*x.shape[:4], self.blocks, x.shape[4])) for x in (dB, dC)]
        differentiate[self.grid](
            *self.inputs.tensors,
            dy,
            self.states,
            dstates,
            du,
            ddelta,
            *per_block,
            skip_terms,
            bias_terms,
            *self.sizes,
            num_warps=1,
        )
        if self.blocks > 1:
            for total, terms in zip((dB, dC), per_block, strict=True):
                torch.sum(terms, 4, out=total)
        for total, terms in ((dA, self.states[:, :, :-1]), (dskip, skip_terms), (dbias, bias_terms)):
            torch.sum(terms, (0, 2), out=total)


def _passes(inputs: ScanInputs) -> Iterator[tuple[_Pass, slice]]:
    """The output is a sum over the states, so each further pass adds to it, with no skip term."""
    u = as_rows(inputs.u[:, :, :, :1] if inputs.u.stride(3) == 0 else inputs.u)
    delta, skip, bias = as_rows(inputs.delta), inputs.skip.contiguous(), inputs.bias.contiguous()
    for first in range(0, inputs.A.shape[2], _STATES_AT_ONCE):
        states = slice(first, first + _STATES_AT_ONCE)
        A, B, C = (_part(x, states) for x in (inputs.A, inputs.B, inputs.C))
        tensors = (u, delta, A.contiguous(), as_rows(B), as_rows(C), torch.zeros_like(skip) if first else skip, bias)
        yield _Pass(inputs.with_tensors(tensors)), states


def _part(x: Tensor, states: slice) -> Tensor:
    return x if x.shape[-1] <= _STATES_AT_ONCE else x[..., states]


def scan_forward(inputs: ScanInputs, y: Tensor, last: Tensor) -> None:
    with torch.cuda.device_of(y):
        for run, states in _passes(inputs):
            adding, last_part = states.start > 0, _part(last, states)
            y_written, last_written = writable(y, adding), writable(last_part)
            run.forward(y_written, last_written)
            deliver(y, y_written, adding)
            deliver(last_part, last_written)


def scan_backward(inputs: ScanInputs, dy: Tensor, dlast: Tensor, gradients: Sequence[Tensor]) -> None:
    du, ddelta, dA, dB, dC, dskip, dbias = gradients
    with torch.cuda.device_of(dy):
        dy = as_rows(dy)
        for run, states in _passes(inputs):
            adding = states.start > 0
            per_state = [(_part(x, states), False) for x in (dA, dB, dC)]
            outputs = [(du, adding), (ddelta, adding), *per_state, (dskip, False), (dbias, adding)]
            written = [writable(*output) for output in outputs]
            run.backward(dy, _part(dlast, states).contiguous(), written)
            for (output, adds), value in zip(outputs, written, strict=True):
                deliver(output, value, adds)
