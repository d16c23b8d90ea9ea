"""The scan on the CPU. A work item is one part of the channels of one sequence, taken a tile of tokens at a time.

The backward pass replays one tile at a time, last first, from a checkpoint: the state before that tile. A node keeps
the checkpoints of its forward pass; the scan alone finds them again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from weave_kernels.constants import LOG2_E
from weave_kernels.cpu.functions import exp2, sigmoid, softplus
from weave_kernels.cpu.launch import Share, ceil_div, kernel, round_up
from weave_kernels.cpu.matrices import Matrix, add_column_sums, blank, fetch, get, put
from weave_kernels.cpu.memory import empty, prefer_huge_pages
from weave_kernels.cpu.recurrence import SWEEP_SCRATCH, TILE, Tile, sweep, sweep_back
from weave_kernels.cpu.runtime import release, zeros
from weave_kernels.cpu.simd import LANES, Pointer, inline, load, splat, subroutine
from weave_kernels.cpu.stretches import Stretches, catch_up, launches, stretch_of
from weave_kernels.cpu.tiles import Run, Strided, copy, plan_run, read_tile, select, transpose, write_tile
from weave_kernels.interface import ScanInputs, checkpoint_floats

_WIDEST_PART = 64


class Scan(NamedTuple):
    u: Strided
    delta: Strided
    B: Strided
    C: Strided
    A: Pointer
    skip: Pointer
    bias: Pointer
    real: int  # The channels of those three. Any beyond them are padding.
    logarithmic: bool  # `A` holds log(-A).
    softplus: bool
    directions: int
    height: int
    width: int
    groups: int
    channels: int
    states: int
    part: int
    checkpoints: Pointer  # [batch * groups, tiles, channel block, state, lane], if `has_checkpoints`
    has_checkpoints: bool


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
def _begin(scan: Scan, item: int, arena: Pointer) -> Work:
    """The item's place, and buffers of zeros."""
    sequence, part = divmod(item, ceil_div(scan.channels, scan.part))
    batch, group = divmod(sequence, scan.groups)
    channel, states = part * scan.part, round_up(scan.states, 4)
    channels = min(scan.part, scan.channels - channel)
    pitch = round_up(channels, LANES)
    size = TILE * pitch
    tile = Tile(
        zeros(arena, size), zeros(arena, size), zeros(arena, TILE * states), zeros(arena, TILE * states), pitch, states
    )
    return Work(
        batch, group, channel, channels, sequence * scan.channels + channel, tile,
        zeros(arena, size), zeros(arena, size), zeros(arena, size),
        zeros(arena, pitch * states), zeros(arena, pitch * states), zeros(arena, pitch), zeros(arena, pitch),
    )  # fmt: skip


@subroutine
def _read_weights(scan: Scan, work: Work) -> None:
    first, count = work.group * scan.real + work.channel, min(work.channels, scan.real - work.channel)
    _read_states(work.rates, scan.A + first * scan.states, count, scan.states)
    for index in range(0, work.tile.channels * work.tile.states, LANES):
        rate = load(work.rates, index) * LOG2_E
        work.rates[index] = exp2(rate) * -LOG2_E if scan.logarithmic else rate
    copy(work.skip, scan.skip + first, count)
    copy(work.bias, scan.bias + first, count)


@inline
def _part_of(x: Strided, work: Work) -> Strided:
    return select(x, work.batch, work.group, work.channel)


@subroutine
def _stage(scan: Scan, work: Work, start: int, onward: int, needs_C: bool) -> Run:
    """Fills the tiles for the tokens from step `start`; y starts as the skip term."""
    run, tile = plan_run(start, onward, scan.height, scan.width, scan.directions, work.group), work.tile
    for target, x in ((work.u, scan.u), (work.delta, scan.delta)):
        read_tile(target, tile.channels, _part_of(x, work), run, work.channels)
    read_tile(tile.B, tile.states, select(scan.B, work.batch, work.group, 0), run, scan.states)
    if needs_C:
        read_tile(tile.C, tile.states, select(scan.C, work.batch, work.group, 0), run, scan.states)
    for channel in range(0, tile.channels, LANES):
        for here in range(channel, run.count * tile.channels, tile.channels):
            u, dt = load(work.u, here), load(work.delta, here) + load(work.bias, channel)
            if scan.softplus:
                dt = softplus(dt)
            tile.dt[here], tile.drive[here], work.y[here] = dt, dt * u, load(work.skip, channel) * u
    return run


@inline
def _checkpoint(scan: Scan, work: Work, start: int) -> Pointer:
    tile = (work.batch * scan.groups + work.group) * ceil_div(scan.height * scan.width, TILE) + start // TILE
    return scan.checkpoints + (tile * round_up(scan.channels, LANES) + work.channel) * work.tile.states


@inline
def _fetch_checkpoint(scan: Scan, work: Work, start: int) -> None:
    fetch(Matrix(_checkpoint(scan, work, start), work.tile.states), 0, work.tile.channels)


@subroutine
def _summarise(summary: Matrix, work: Work, steps: Matrix) -> None:
    for channel in range(0, work.tile.channels, LANES):
        for index in range(channel * work.tile.states, (channel + LANES) * work.tile.states, LANES):
            put(summary, 0, index, load(work.state, index))
            put(summary, 1, index, exp2(load(work.rates, index) * get(steps, 0, channel)))


@kernel
def forward(share: Share, scan: Scan, y: Strided, last: Pointer, has_output: bool, stretches: Stretches) -> None:
    for item in range(share.first, share.stop):
        own = stretch_of(stretches, item, scan.height * scan.width)
        work, steps = _begin(scan, own.sequence, share.arena), blank(share.arena, 1, scan.part)
        tile, writes, keeps = work.tile, has_output and own.is_exact, scan.has_checkpoints and own.is_exact
        _read_weights(scan, work)
        catch_up(work.state, tile.channels * tile.states, stretches, item)
        for start in range(own.start, own.stop, TILE):
            if keeps:
                copy(_checkpoint(scan, work, start), work.state, tile.channels * tile.states)
            run = _stage(scan, work, start, TILE, writes)
            sweep(tile, run.count, work.rates, work.state, work.y, writes)
            if keeps:
                _fetch_checkpoint(scan, work, start + TILE)
            if writes:
                write_tile(work.y, tile.channels, _part_of(y, work), run, work.channels)
            if own.summary.pitch:
                add_column_sums(steps, Matrix(tile.dt, tile.channels), run.count, tile.channels)
        if own.summary.pitch:
            _summarise(own.summary, work, steps)
        if own.stop == scan.height * scan.width:
            _write_states(last + work.row * scan.states, work.state, work.channels, scan.states)
        release(share.arena)


def run_forward(items: int, scan: Scan, y: Strided, last: Tensor, has_output: bool) -> None:
    for count, stretches in launches(items, scan.height * scan.width, scan.part * round_up(scan.states, 4)):
        forward(count, scan, y, last, has_output, stretches)


class Gradients(NamedTuple):
    """Each part of the channels has its own terms of B and C; each image has its own of A, skip and bias."""

    u: Strided
    delta: Strided
    B: Strided
    C: Strided
    part_stride: int
    A: Pointer
    skip: Pointer
    bias: Pointer


@subroutine
def _differentiate(scan: Scan, item: int, arena: Pointer, dy: Strided, dlast: Pointer, out: Gradients) -> None:
    work, d = _begin(scan, item, arena), _begin(scan, item, arena)  # The second holds the gradients of the first.
    tile, pitch = work.tile, work.tile.channels
    _read_weights(scan, work)
    _read_states(d.state, dlast + work.row * scan.states, work.channels, scan.states)
    scratch = zeros(arena, SWEEP_SCRATCH)
    for start in range(round_up(scan.height * scan.width, TILE) - TILE, -1, -TILE):
        run = _stage(scan, work, start, -TILE, True)
        read_tile(d.y, pitch, _part_of(dy, work), run, work.channels)
        sweep_back(tile, run.count, work.rates, _checkpoint(scan, work, start), d.y, d.state, d.rates, d.tile, scratch)
        _fetch_checkpoint(scan, work, start - TILE)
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
        for source, x in ((d.u, out.u), (d.delta, out.delta)):
            write_tile(source, pitch, _part_of(x, work), run, work.channels)
        for source, x in ((d.tile.B, out.B), (d.tile.C, out.C)):
            terms = Strided(x.data + work.channel // scan.part * out.part_stride, x.batch, x.token, x.group, x.channel)
            write_tile(source, tile.states, select(terms, work.batch, work.group, 0), run, scan.states)
    _write_states(out.A + work.row * scan.states, d.rates, work.channels, scan.states)
    copy(out.skip + work.row, d.skip, work.channels)
    copy(out.bias + work.row, d.bias, work.channels)


@kernel
def backward(share: Share, scan: Scan, dy: Strided, dlast: Pointer, out: Gradients) -> None:
    for item in range(share.first, share.stop):
        _differentiate(scan, item, share.arena, dy, dlast, out)
        release(share.arena)


def _strided(x: Tensor, directions: int = 1) -> Strided:
    x = x.flatten(1, 2).float()
    if x.stride(3) != 1 and (x.stride(1) != 1 or directions > 1):
        x = x.contiguous()
    batch, token, group, channel = x.stride()
    return Strided(x, batch, token, group, channel if x.shape[3] > 1 else 1)


def split_channels(sequences: int, channels: int) -> tuple[int, int]:
    """The width and the number of parts: enough to feed every thread, and narrow enough to stay in cache."""
    parts = max(ceil_div(torch.get_num_threads(), sequences), ceil_div(channels, _WIDEST_PART))
    part = round_up(ceil_div(channels, parts), LANES)
    return part, ceil_div(channels, part)


def _describe(inputs: ScanInputs, has_checkpoints: bool) -> tuple[Scan, int]:
    """The kernels' view of the inputs, and the number of items."""
    batch, height, width, groups, channels = inputs.u.shape
    part, parts = split_channels(batch * groups, channels)
    u, delta, B, C = (_strided(x, inputs.directions) for x in (inputs.u, inputs.delta, inputs.B, inputs.C))
    A, skip, bias = (x.float().contiguous() for x in (inputs.A, inputs.skip, inputs.bias))
    checkpoints = empty(batch, checkpoint_floats(height * width, *A.shape)) if has_checkpoints else None
    sizes = (height, width, groups, channels, A.shape[2], part, checkpoints, has_checkpoints)
    scan = Scan(u, delta, B, C, A, skip, bias, channels, False, inputs.softplus, inputs.directions, *sizes)
    return scan, batch * groups * parts


def scan_forward(inputs: ScanInputs, y: Tensor, last: Tensor) -> None:
    scan, items = _describe(inputs, False)
    prefer_huge_pages(y)
    run_forward(items, scan, _strided(y), last, True)


def scan_backward(inputs: ScanInputs, dy: Tensor, dlast: Tensor, gradients: Sequence[Tensor]) -> None:
    scan, items = _describe(inputs, True)
    run_forward(items, scan, scan.delta, empty(*dlast.shape), False)
    prefer_huge_pages(*gradients)
    du, ddelta, dA, dB, dC, dskip, dbias = gradients
    parts = ceil_div(scan.channels, scan.part)
    dB_terms, dC_terms = (
        x[None] if parts == 1 else x.new_empty_strided((parts, *x.shape), (x.numel(), *x.stride())) for x in (dB, dC)
    )
    out = Gradients(
        _strided(du), _strided(ddelta), _strided(dB)._replace(data=dB_terms), _strided(dC)._replace(data=dC_terms),
        dB.numel(), empty(*dlast.shape), empty(len(dlast), *dskip.shape), empty(len(dlast), *dbias.shape),
    )  # fmt: skip
    backward(items, scan, _strided(dy, scan.directions), dlast.contiguous(), out)
    for total, terms in zip((dA, dskip, dbias), (out.A, out.skip, out.bias), strict=True):
        torch.sum(terms, 0, out=total)
    if parts > 1:
        torch.sum(dB_terms, 0, out=dB)
        torch.sum(dC_terms, 0, out=dC)
