"""The two-way scan. An item is one direction of one head of one image.

With one decay for a whole state, every gradient is a scan of the same kind, so no state is kept for each token.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from weave_kernels.cpu.launch import Share, ceil_div, kernel
from weave_kernels.cpu.matrices import Matrix, below, get, put, right_of, row_dots
from weave_kernels.cpu.runtime import release, zeros
from weave_kernels.cpu.simd import LANES, Pointer, add_products, inline, load, load_quad, splat, spread, subroutine
from weave_kernels.cpu.stretches import Stretches, catch_up, stretch_of
from weave_kernels.cpu.tiles import copy
from weave_kernels.cpu.weave2.description import Node, Planes
from weave_kernels.interface import CPU_TILE as TILE


class ScanGradients(NamedTuple):
    """The terms of each scan. Scans are counted by direction, then by head."""

    u: Matrix  # [tokens, scans * head_width]
    BC: Matrix  # [tokens, scans * 2 * states]
    dt: Matrix  # [scans, tokens]


class _Sequence(NamedTuple):
    """Its rows run in the order of reading, so a pitch may be negative."""

    scan: int
    first: int
    step: int
    u: Matrix
    B: Matrix
    C: Matrix
    dt: Matrix
    decay: Matrix


@inline
def _ordered(x: Matrix, column: int, first: int, step: int) -> Matrix:
    return Matrix(x.data + (first * x.pitch + column), step * x.pitch)


@subroutine
def _sequence(node: Node, x: Matrix, tokens: int, item: int) -> _Sequence:
    image, scan = divmod(item, 2 * node.heads)
    backwards, head = divmod(scan, node.heads)
    first, step = image * tokens + backwards * (tokens - 1), 1 - 2 * backwards
    rows, decays = _ordered(x, 0, first, step), node.content + (x.pitch - node.content) // 2
    B = right_of(rows, 2 * node.scanned)
    return _Sequence(
        scan, first, step, right_of(rows, head * node.head_width), B, right_of(B, node.states),
        right_of(rows, node.content + head), right_of(rows, decays + head),
    )  # fmt: skip


def _sweeping(is_adjoint: bool) -> Callable[..., None]:
    @subroutine
    def sweep(
        out: Matrix, query: Matrix, key: Matrix, value: Matrix, keys: int, values: int, of: _Sequence, start: int,
        count: int, state: Pointer,
    ) -> None:  # fmt: skip
        """state = decay state + dt key value, and out = query state. The adjoint runs backwards and leaves out dt."""
        for column in range(0, values, LANES):
            for n in range(0, keys, 4):
                slot = column * keys + n * LANES
                h = load_quad(state, slot)
                for index in range(count):
                    t = start + (count - 1 - index if is_adjoint else index)
                    decay, added = of.decay.data[t * of.decay.pitch], get(value, t, column)
                    if is_adjoint:
                        h += spread(key.data, t * key.pitch + n) * added
                    else:
                        h = decay * h + spread(key.data, t * key.pitch + n) * (added * of.dt.data[t * of.dt.pitch])
                    so_far = get(out, t, column) if n else splat(0.0)
                    put(out, t, column, add_products(so_far, h, spread(query.data, t * query.pitch + n)))
                    if is_adjoint:
                        h *= decay
                state[slot] = h

    return sweep


_sweep, _sweep_back = _sweeping(False), _sweeping(True)


@kernel
def forward(share: Share, node: Node, planes: Planes, tokens: int, stretches: Stretches) -> None:
    size = node.states * node.head_width
    for item in range(share.first, share.stop):
        own, state = stretch_of(stretches, item, tokens), zeros(share.arena, size)
        of = _sequence(node, planes.activated, tokens, own.sequence)
        y = _ordered(planes.scans, of.scan * node.head_width, of.first, of.step)
        catch_up(state, size, stretches, item)
        for start in range(own.start, own.stop, TILE):
            _sweep(y, of.C, of.B, of.u, node.states, node.head_width, of, start, min(TILE, tokens - start), state)
        if own.summary.pitch:
            steps = 0.0
            for t in range(own.start, own.stop):
                steps += of.dt.data[t * of.dt.pitch]
            for index in range(0, size, LANES):
                put(own.summary, 0, index, load(state, index))
                put(own.summary, 1, index, splat(math.exp(-steps)))
        release(share.arena)


@inline
def _dot(x: Pointer, y: Pointer, count: int, lanes: Pointer) -> float:
    total = splat(0.0)
    for index in range(0, count, LANES):
        total += load(x, index) * load(y, index)
    lanes[0], found = total, 0.0
    for lane in range(LANES):
        found += lanes[lane]
    return found


@subroutine
def _differentiate(arena: Pointer, node: Node, of: _Sequence, tokens: int, dy: Matrix, out: ScanGradients) -> None:
    width, states, size = node.head_width, node.states, node.head_width * node.states
    du, dB = (
        _ordered(out.u, of.scan * width, of.first, of.step),
        _ordered(out.BC, of.scan * 2 * states, of.first, of.step),
    )
    dC, ddt, tiles = right_of(dB, states), below(out.dt, of.scan).data + of.first, ceil_div(tokens, TILE)
    before = zeros(arena, (tiles + 1) * size)  # The state ahead of each tile.
    for tile in range(tiles):
        state = before + (tile + 1) * size
        copy(state, before + tile * size, size)
        _sweep(dC, dy, of.u, of.B, width, states, of, tile * TILE, min(TILE, tokens - tile * TILE), state)
    dstate, dtransposed, lanes = zeros(arena, size), zeros(arena, size), zeros(arena, TILE * LANES)
    written, read = zeros(arena, TILE), zeros(arena, TILE)
    for tile in range(tiles - 1, -1, -1):
        start, count = tile * TILE, min(TILE, tokens - tile * TILE)
        _sweep_back(du, of.B, of.C, dy, states, width, of, start, count, dtransposed)
        _sweep_back(dB, of.u, dy, of.C, width, states, of, start, count, dstate)
        row_dots(written, below(of.B, start), below(dB, start), count, states, 1.0, lanes)
        row_dots(read, below(of.C, start), below(dC, start), count, states, 1.0, lanes)
        # The log decay's gradient gains what a token writes and loses what it reads. Each tile starts it anew, exactly.
        dlog_decay = _dot(dstate, before + tile * size, size, lanes)
        for t in range(start, start + count):
            dt = of.dt.data[t * of.dt.pitch]
            ddt[t * of.step] = written[t - start] - dlog_decay
            dlog_decay += dt * written[t - start] - read[t - start]
            for x, columns in ((du, width), (dB, states)):
                for column in range(0, columns, LANES):
                    put(x, t, column, get(x, t, column) * dt)


@kernel
def backward(share: Share, node: Node, planes: Planes, tokens: int, dy: Matrix, out: ScanGradients) -> None:
    for item in range(share.first, share.stop):
        of = _sequence(node, planes.activated, tokens, item)
        own = _ordered(dy, of.scan % node.heads * node.head_width, of.first, of.step)
        _differentiate(share.arena, node, of, tokens, own, out)
        release(share.arena)
