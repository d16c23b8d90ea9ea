"""The scan over one tile of tokens, forward and backward, on a vector of channels and four states at a time.

Rates (A in base 2) and states are stored `[channel block, state, lane]`, with the states padded to a multiple of 4.
Padding has zero inputs, so it adds nothing to any sum.
"""

from typing import NamedTuple

from weave_kernels.constants import LN_2
from weave_kernels.cpu.functions import exp2
from weave_kernels.cpu.simd import (
    LANES,
    QUAD,
    Pointer,
    add_products,
    load,
    load_four,
    load_quad,
    row_sums,
    splat_quad,
    spread,
    subroutine,
)
from weave_kernels.cpu.tiles import clear
from weave_kernels.interface import CPU_TILE

TILE = CPU_TILE
SWEEP_SCRATCH = 4 * TILE * QUAD + 4 * TILE


class Tile(NamedTuple):
    dt: Pointer  # [tokens, channels]
    drive: Pointer  # dt * u
    B: Pointer  # [tokens, states]
    C: Pointer
    channels: int
    states: int


@subroutine
def sweep(tile: Tile, count: int, rates: Pointer, state: Pointer, y: Pointer, has_output: bool) -> None:
    """Advances `state` by `count` tokens, and adds C . h to the tile `y`."""
    for channel in range(0, tile.channels, LANES):
        for n in range(0, tile.states, 4):
            slot = channel * tile.states + n * LANES
            rate, h = load_quad(rates, slot), load_quad(state, slot)
            for t in range(count):
                here, row = t * tile.channels + channel, t * tile.states + n
                h = exp2(load(tile.dt, here) * rate) * h + load(tile.drive, here) * spread(tile.B, row)
                if has_output:
                    y[here] = add_products(load(y, here), h, spread(tile.C, row))
            state[slot] = h


@subroutine
def sweep_back(
    tile: Tile,
    count: int,
    rates: Pointer,
    state: Pointer,
    dy: Pointer,
    dstate: Pointer,
    dA: Pointer,
    d: Tile,
    scratch: Pointer,
) -> None:
    """Given `state` before the tile and its gradient `dstate` after it: moves `dstate` back, adds to `dA`, fills `d`.

    `d.dt` holds only what flows through the decay. The caller adds what flows through `d.drive`.
    """
    decays, earlier = scratch, scratch + TILE * QUAD
    dB_lanes, dC_lanes, sums = scratch + 2 * TILE * QUAD, scratch + 3 * TILE * QUAD, scratch + 4 * TILE * QUAD
    clear(d.dt, count * tile.channels)
    clear(d.drive, count * tile.channels)
    for n in range(0, tile.states, 4):
        for channel in range(0, tile.channels, LANES):
            slot = channel * tile.states + n * LANES
            rate, h = load_quad(rates, slot), load_quad(state, slot)
            for t in range(count):
                here, row = t * tile.channels + channel, t * tile.states + n
                decay = exp2(load(tile.dt, here) * rate)
                decays[t * QUAD], earlier[t * QUAD] = decay, h
                h = decay * h + load(tile.drive, here) * spread(tile.B, row)
            A, g, dA_tile = rate * LN_2, load_quad(dstate, slot), splat_quad(0.0)
            for t in range(count - 1, -1, -1):
                here, row = t * tile.channels + channel, t * tile.states + n
                dout = load(dy, here)
                g += spread(tile.C, row) * dout
                dB, dC = g * load(tile.drive, here), h * dout
                if channel:
                    dB, dC = dB + load_quad(dB_lanes, t * QUAD), dC + load_quad(dC_lanes, t * QUAD)
                dB_lanes[t * QUAD], dC_lanes[t * QUAD] = dB, dC
                d.drive[here] = add_products(load(d.drive, here), g, spread(tile.B, row))
                g, h = g * load_quad(decays, t * QUAD), load_quad(earlier, t * QUAD)
                dlog_decay = g * h
                d.dt[here] = add_products(load(d.dt, here), dlog_decay, A)
                dA_tile += dlog_decay * load(tile.dt, here)
            dstate[slot], dA[slot] = g, load_quad(dA, slot) + dA_tile
        for lanes, target in ((dB_lanes, d.B), (dC_lanes, d.C)):
            for first in range(0, 4 * count, LANES):
                sums[first] = row_sums(lanes + first * LANES)
            for t in range(count):
                target[t * tile.states + n] = load_four(sums, 4 * t)
