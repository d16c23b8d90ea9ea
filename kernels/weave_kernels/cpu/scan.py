"""The scan on the CPU. A work item is one part of the channels of one sequence, taken a tile of tokens at a time.

The backward pass keeps the state before each tile, and replays one tile at a time, last first.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from weave_kernels.constants import LOG2_E
from weave_kernels.cpu.functions import sigmoid, softplus
from weave_kernels.cpu.launch import ceil_div, empty, kernel, round_up
from weave_kernels.cpu.recurrence import SWEEP_SCRATCH, TILE, Tile, sweep, sweep_back
from weave_kernels.cpu.simd import LANES, Pointer, inline, load, splat, subroutine
from weave_kernels.cpu.tiles import Run, Strided, clear, copy, plan_run, read_tile, select, transpose, write_tile
from weave_kernels.interface import ScanInputs

_WIDEST_PART = 64


class Scan(NamedTuple):
    u: Strided
    delta: Strided
    B: Strided
    C: Strided
    A: Pointer
    skip: Pointer
    bias: Pointer
    softplus: bool
    directions: int
    height: int
    width: int
    groups: int
    channels: int
    states: int
    part: int


class Work(NamedTuple):
    """One item's place in the tensors, and the scratch memory that both passes use."""

    batch: int
    group: int
    channel: int
    channels: int
    row: int  # In [batch, groups, channels].
    tile: Tile
    u: Pointer
    delta: Pointer
    y: Pointer
    rates: Pointer
    state: Pointer
    skip: Pointer
    bias: Pointer
    end: Pointer


@subroutine
def _work_size(part: int, states: int) -> int:
    return TILE * (5 * part + 2 * states) + 2 * part * (states + 1)


@subroutine
def _read_states(target: Pointer, source: Pointer, channels: int, states: int) -> None:
    for first in range(0, channels, LANES):
        block = target + first * round_up(states, 4)
        transpose(block, LANES, source + first * states, states, min(LANES, channels - first), states)


@subroutine
def _write_states(target: Pointer, source: Pointer, channels: int, states: int) -> None:
    for first in range(0, channels, LANES):
        block = source + first * round_up(states, 4)
        transpose(target + first * states, states, block, LANES, states, min(LANES, channels - first))


@subroutine
def _begin(scan: Scan, item: int, scratch: Pointer) -> Work:
    sequence, part = divmod(item, ceil_div(scan.channels, scan.part))
    batch, group = divmod(sequence, scan.groups)
    channel, states = part * scan.part, round_up(scan.states, 4)
    channels = min(scan.part, scan.channels - channel)
    pitch = round_up(channels, LANES)
    clear(scratch, _work_size(pitch, states))
    size, rates = TILE * pitch, scratch + TILE * (5 * pitch + 2 * states)
    tile = Tile(scratch, scratch + size, scratch + 5 * size, scratch + (5 * size + TILE * states), pitch, states)
    skip, weights = rates + 2 * pitch * states, group * scan.channels + channel
    _read_states(rates, scan.A + weights * scan.states, channels, scan.states)
    for index in range(0, pitch * states, LANES):
        rates[index] = load(rates, index) * LOG2_E
    copy(skip, scan.skip + weights, channels)
    copy(skip + pitch, scan.bias + weights, channels)
    return Work(
        batch, group, channel, channels, sequence * scan.channels + channel, tile,
        scratch + 2 * size, scratch + 3 * size, scratch + 4 * size,
        rates, rates + pitch * states, skip, skip + pitch, skip + 2 * pitch,
    )  # fmt: skip


@inline
def _part_of(x: Strided, work: Work) -> Strided:
    return select(x, work.batch, work.group, work.channel)


@subroutine
def _stage(scan: Scan, work: Work, start: int) -> Run:
    """Fills the tiles for the tokens from step `start`; y starts as the skip term."""
    run, tile = plan_run(start, TILE, scan.height, scan.width, scan.directions, work.group), work.tile
    for target, x in ((work.u, scan.u), (work.delta, scan.delta)):
        read_tile(target, tile.channels, _part_of(x, work), run, work.channels)
    for target, x in ((tile.B, scan.B), (tile.C, scan.C)):
        read_tile(target, tile.states, select(x, work.batch, work.group, 0), run, scan.states)
    for channel in range(0, tile.channels, LANES):
        for here in range(channel, run.count * tile.channels, tile.channels):
            u, dt = load(work.u, here), load(work.delta, here) + load(work.bias, channel)
            if scan.softplus:
                dt = softplus(dt)
            tile.dt[here], tile.drive[here], work.y[here] = dt, dt * u, load(work.skip, channel) * u
    return run


@kernel
def _forward(item: int, scratch: Pointer, scan: Scan, y: Strided, last: Pointer) -> None:
    work = _begin(scan, item, scratch)
    for start in range(0, scan.height * scan.width, TILE):
        run = _stage(scan, work, start)
        sweep(work.tile, run.count, work.rates, work.state, work.y, True)
        write_tile(work.y, work.tile.channels, _part_of(y, work), run, work.channels)
    _write_states(last + work.row * scan.states, work.state, work.channels, scan.states)


@kernel
def _backward(
    item: int, scratch: Pointer, scan: Scan, dy: Strided, dlast: Pointer, du: Strided, ddelta: Strided, dB: Strided,
    dC: Strided, dA: Pointer, dskip: Pointer, dbias: Pointer,
) -> None:  # fmt: skip
    """dB and dC have a batch entry for each part of the channels; dA, dskip and dbias have one for each image."""
    work = _begin(scan, item, scratch)
    d = _begin(scan, item, work.end)  # The same buffers again, for the gradients.
    tile, pitch, state_size = work.tile, work.tile.channels, work.tile.channels * work.tile.states
    clear(d.rates, 2 * (state_size + pitch))
    _read_states(d.state, dlast + work.row * scan.states, work.channels, scan.states)
    checkpoints, tiles = d.end + SWEEP_SCRATCH, ceil_div(scan.height * scan.width, TILE)
    for index in range(tiles):
        copy(checkpoints + index * state_size, work.state, state_size)
        sweep(tile, _stage(scan, work, index * TILE).count, work.rates, work.state, work.y, False)
    for index in range(tiles - 1, -1, -1):
        run = _stage(scan, work, index * TILE)
        read_tile(d.y, pitch, _part_of(dy, work), run, work.channels)
        sweep_back(tile, run.count, work.rates, checkpoints + index * state_size, d.y, d.state, d.rates, d.tile, d.end)
        for channel in range(0, pitch, LANES):
            skip_sum, bias_sum = splat(0.0), splat(0.0)
            for here in range(channel, run.count * pitch, pitch):
                u, dout, ddrive = load(work.u, here), load(d.y, here), load(d.tile.drive, here)
                ddt = load(d.tile.dt, here) + ddrive * u
                if scan.softplus:
                    ddt *= sigmoid(load(work.delta, here) + load(work.bias, channel))
                d.u[here], d.delta[here] = ddrive * load(tile.dt, here) + dout * load(work.skip, channel), ddt
                skip_sum, bias_sum = skip_sum + dout * u, bias_sum + ddt
            d.skip[channel], d.bias[channel] = load(d.skip, channel) + skip_sum, load(d.bias, channel) + bias_sum
        for source, x in ((d.u, du), (d.delta, ddelta)):
            write_tile(source, pitch, _part_of(x, work), run, work.channels)
        entry = work.batch * ceil_div(scan.channels, scan.part) + work.channel // scan.part
        for source, x in ((d.tile.B, dB), (d.tile.C, dC)):
            write_tile(source, tile.states, select(x, entry, work.group, 0), run, scan.states)
    _write_states(dA + work.row * scan.states, d.rates, work.channels, scan.states)
    copy(dskip + work.row, d.skip, work.channels)
    copy(dbias + work.row, d.bias, work.channels)


def _strided(x: Tensor, directions: int = 1) -> Strided:
    x = x.flatten(1, 2).float()
    if x.stride(3) != 1 and (x.stride(1) != 1 or directions > 1):
        x = x.contiguous()
    batch, token, group, channel = x.stride()
    return Strided(x, batch, token, group, channel if x.shape[3] > 1 else 1)


def _describe(inputs: ScanInputs) -> tuple[Scan, int]:
    """The kernels' view of the inputs, and the number of parts that the channels are split into."""
    batch, height, width, groups, channels = inputs.u.shape
    parts = max(ceil_div(torch.get_num_threads(), batch * groups), ceil_div(channels, _WIDEST_PART))
    part = round_up(ceil_div(channels, parts))
    u, delta, B, C = (_strided(x, inputs.directions) for x in (inputs.u, inputs.delta, inputs.B, inputs.C))
    A, skip, bias = (x.float().contiguous() for x in (inputs.A, inputs.skip, inputs.bias))
    sizes = (height, width, groups, channels, A.shape[2], part)
    return Scan(u, delta, B, C, A, skip, bias, inputs.softplus, inputs.directions, *sizes), ceil_div(channels, part)


def scan_forward(inputs: ScanInputs, y: Tensor, last: Tensor) -> None:
    scan, parts = _describe(inputs)
    _forward(len(y) * scan.groups * parts, _work_size(scan.part, round_up(scan.states, 4)), scan, _strided(y), last)


def scan_backward(inputs: ScanInputs, dy: Tensor, dlast: Tensor, gradients: Sequence[Tensor]) -> None:
    scan, parts = _describe(inputs)
    du, ddelta, dA, dB, dC, dskip, dbias = gradients
    batch, states = len(dy), round_up(scan.states, 4)
    per_part = [
        x if parts == 1 else x.new_empty_strided((batch * parts, *x.shape[1:]), (x[0].numel(), *x.stride()[1:]))
        for x in (dB, dC)
    ]
    per_image = [empty(batch, *x.shape) for x in (dA, dskip, dbias)]
    checkpoints = ceil_div(scan.height * scan.width, TILE) * scan.part * states
    _backward(
        batch * scan.groups * parts, 2 * _work_size(scan.part, states) + SWEEP_SCRATCH + checkpoints,
        scan, _strided(dy, scan.directions), dlast.contiguous(), *map(_strided, (du, ddelta, *per_part)), *per_image,
    )  # fmt: skip
    if parts > 1:
        for total, terms in zip((dB, dC), per_part, strict=True):
            torch.sum(terms.unflatten(0, (batch, parts)), 1, out=total)
    for total, terms in zip((dA, dskip, dbias), per_image, strict=True):
        torch.sum(terms, 0, out=total)
