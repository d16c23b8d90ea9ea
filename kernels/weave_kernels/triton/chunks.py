"""The scan's kernels. One warp takes 32 channels and up to 16 states through one chunk of tokens; see `lanes`.

`summarise` runs each chunk from a zero state, `carry` turns those summaries into every chunk's true incoming state,
and `replay` or `differentiate` runs the chunks again. Nothing is added atomically, so every run gives the same bits.

States are `[sequences, chunks + 1, channels, states]`, the state before each chunk and after the last. Their
gradients have the same shape and start from the far end. Loops read several tokens before they use the first, since a
load cannot move above a store.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weave_kernels.triton.functions import LOG2_E, below, sigmoid, softplus
from weave_kernels.triton.lanes import (
    LANES,
    STATES_IN_A_LANE,
    over_channels,
    over_states,
    own_states,
    spread,
    summed_state,
)

CARRIED_STATES = tl.constexpr(8)  # By one program.
UNROLL, BACKWARD_UNROLL = tl.constexpr(4), tl.constexpr(2)
_SEGMENTS, _CARRY_LEVELS = tl.constexpr(32), tl.constexpr(5)

kernel = triton.jit(do_not_specialize=["height", "width", "steps", "chunks"])


class Layout(NamedTuple):
    """Compile-time facts. Each field is a `tl.constexpr`."""

    groups: Any
    channels: Any
    blocks: Any  # Of channels.
    states: Any  # Of this pass.
    team: Any
    all_states: Any
    pitch: Any  # Of B, C and their gradients.
    directions: Any
    softplus: Any
    logarithmic: Any  # A is given as log(-A).
    u_groups: Any  # 1 if all directions read the same u.
    dy_groups: Any
    adds: Any  # To what a pass over earlier states has written.


class _Place(NamedTuple):
    batch: Any
    sequence: Any
    chunk: Any
    group: Any
    block: Any
    channel: Any  # [32]
    real: Any
    first_row: Any
    start: Any
    stop: Any
    height: Any
    width: Any


@triton.jit
def _locate(height: tl.tensor, width: tl.tensor, steps: tl.tensor, chunks: tl.tensor, layout: Layout) -> _Place:
    """Programs that read the same tokens are neighbours, so that they meet in the cache."""
    program = tl.program_id(0)
    block, group = program % layout.blocks, program // layout.blocks % layout.groups
    run = program // (layout.blocks * layout.groups)
    batch, chunk = (run // chunks).to(tl.int64), run % chunks
    channel = block * LANES + tl.arange(0, LANES)
    length, start = height * width, chunk * steps
    stop, real = start + tl.minimum(steps, length - start), below(channel, layout.channels, LANES)
    sequence = batch * layout.groups + group
    return _Place(batch, sequence, chunk, group, block, channel, real, batch * length, start, stop, height, width)


@triton.jit
def _token(step: tl.tensor, at: _Place, layout: Layout) -> tl.tensor:
    """The token of its image that this direction reads at `step`."""
    if layout.directions == 4:
        step = tl.where(at.group % 2 == 1, step % at.height * at.width + step // at.height, step)
    if layout.directions > 1:
        step = tl.where(2 * at.group >= layout.directions, at.height * at.width - 1 - step, step)
    return tl.cast(step, tl.uint32).to(tl.int64)


@triton.jit
def _channels_of(table: tl.tensor, groups: tl.constexpr, at: _Place, layout: Layout) -> tl.tuple:
    """A stream: each lane's address at the image's first token, the step to the next, and which lanes have one."""
    first = table + (at.first_row * groups + at.group % groups) * layout.channels + at.channel
    return first, groups * layout.channels, at.real


@triton.jit
def _coupling_of(table: tl.tensor, at: _Place, layout: Layout) -> tl.tuple:
    """The stream of each lane's states of B or C."""
    n = own_states(layout.team)
    first = table + (at.first_row * layout.groups + at.group) * layout.pitch + n
    return first, layout.groups * layout.pitch, below(n, layout.states, layout.team * STATES_IN_A_LANE)


@triton.jit
def _terms_of(table: tl.tensor, at: _Place, layout: Layout) -> tl.tuple:
    """The stream of this block of channels' terms of dB or dC."""
    n, is_first = summed_state(layout.team)
    first = table + ((at.first_row * layout.groups + at.group) * layout.blocks + at.block) * layout.pitch + n
    return first, layout.groups * layout.blocks * layout.pitch, is_first & (n < layout.states)


@triton.jit
def _streams(
    u: tl.tensor, delta: tl.tensor, B: tl.tensor, C: tl.tensor, dy: tl.tensor, at: _Place, layout: Layout
) -> tl.tuple:
    return (
        _channels_of(u, layout.u_groups, at, layout), _channels_of(delta, layout.groups, at, layout),
        _coupling_of(B, at, layout), _coupling_of(C, at, layout), _channels_of(dy, layout.dy_groups, at, layout),
    )  # fmt: skip


@triton.jit
def _load(stream: tl.tuple, token: tl.tensor) -> tl.tensor:
    return tl.load(stream[0] + token * stream[1], stream[2], 0.0).to(tl.float32)


@triton.jit
def _store(stream: tl.tuple, token: tl.tuple, value: tl.tensor, adds: tl.constexpr = False) -> None:
    _put(stream[0] + token[0] * stream[1], value, stream[2] & token[1], adds)


@triton.jit
def _put(target: tl.tensor, value: tl.tensor, inside: tl.tensor, adds: tl.constexpr) -> None:
    if adds:
        value += tl.load(target, inside, 0.0)
    tl.store(target, value, inside)


@triton.jit
def _load_weight(table: tl.tensor, at: _Place, layout: Layout) -> tl.tensor:
    return tl.load(table + at.group * layout.channels + at.channel, at.real, 0.0).to(tl.float32)


@triton.jit
def _slice_of(
    table: tl.tensor, entry: tl.tensor, pitch: tl.constexpr, j: tl.constexpr, at: _Place, layout: Layout
) -> tl.tuple:
    """In a table of `[entries, channels, pitch]`."""
    channel, n = (at.channel ^ j)[:, None], own_states(layout.team)
    inside = below(channel, layout.channels, LANES) & below(n, layout.states, layout.team * STATES_IN_A_LANE)
    return table + (entry * layout.channels + channel) * pitch + n, inside


@triton.jit
def _load_states(table: tl.tensor, entry: tl.tensor, pitch: tl.constexpr, at: _Place, layout: Layout) -> tl.tuple:
    slices = ()
    for j in tl.static_range(layout.team):
        place, inside = _slice_of(table, entry, pitch, j, at, layout)
        slices += (tl.load(place, inside, 0.0).to(tl.float32),)
    return slices


@triton.jit
def _store_states(
    table: tl.tensor, entry: tl.tensor, pitch: tl.constexpr, slices: tl.tuple, at: _Place, layout: Layout
) -> None:
    for j in tl.static_range(layout.team):
        place, inside = _slice_of(table, entry, pitch, j, at, layout)
        tl.store(place, slices[j], inside)


@triton.jit
def _rate(A: tl.tensor, layout: Layout) -> tl.tensor:
    """The decay is `exp2(dt * rate)`."""
    return (-tl.exp(A) if layout.logarithmic else A) * LOG2_E


@triton.jit
def _load_rates(A: tl.tensor, at: _Place, layout: Layout) -> tl.tuple:
    slices = _load_states(A, at.group, layout.all_states, at, layout)
    return [_rate(each, layout) for each in slices]


class _Token(NamedTuple):
    index: Any
    live: Any
    x: Any
    delta: Any
    B: Any
    C: Any
    dout: Any


@triton.jit
def _read(step: tl.tensor, live: tl.tensor, streams: tl.tuple, at: _Place, layout: Layout) -> _Token:
    """What a kernel does not use of it is never loaded."""
    token = _token(step, at, layout)
    return _Token(
        token, live, _load(streams[0], token), _load(streams[1], token), _load(streams[2], token),
        _load(streams[3], token), _load(streams[4], token),
    )  # fmt: skip


@triton.jit
def _read_from(first: tl.tensor, count: tl.constexpr, streams: tl.tuple, at: _Place, layout: Layout) -> tl.tuple:
    tokens = (_read(first, True, streams, at, layout),)
    for i in tl.static_range(1, count):
        tokens += (_read(tl.minimum(first + i, at.stop - 1), first + i < at.stop, streams, at, layout),)
    return tokens


@triton.jit
def _read_back_from(last: tl.tensor, count: tl.constexpr, streams: tl.tuple, at: _Place, layout: Layout) -> tl.tuple:
    tokens = (_read(last, True, streams, at, layout),)
    for i in tl.static_range(1, count):
        tokens += (_read(tl.maximum(last - i, at.start), last - i >= at.start, streams, at, layout),)
    return tokens


@triton.jit
def _step(token: _Token, bias: tl.tensor, layout: Layout) -> tl.tensor:
    """Beyond the chunk dt is 0, which leaves the state as it is."""
    raw = token.delta + bias
    return tl.where(token.live, softplus(raw) if layout.softplus else raw, 0.0)


@triton.jit
def _decays(dt: tl.tensor, rate: tl.tuple) -> tl.tuple:
    exponents = _times(rate, spread(dt, len(rate)))
    return [tl.exp2(each) for each in exponents]


@triton.jit
def _times(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    products = ()
    for j in tl.static_range(len(first)):
        products += (first[j] * second[j],)
    return products


@triton.jit
def _plus_scaled(total: tl.tuple, slices: tl.tuple, per_channel: tl.tensor) -> tl.tuple:
    terms, sums = _times(slices, spread(per_channel, len(total))), ()
    for j in tl.static_range(len(total)):
        sums += (total[j] + terms[j],)
    return sums


@triton.jit
def _plus_outer(total: tl.tuple, per_state: tl.tensor, per_channel: tl.tensor) -> tl.tuple:
    return _plus_scaled(total, [per_state for _ in total], per_channel)


@kernel
def summarise(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, bias: tl.tensor, dy: tl.tensor,
    states: tl.tensor, dstates: tl.tensor, elapsed: tl.tensor,
    height: tl.int32, width: tl.int32, steps: tl.int32, chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    """Each chunk's sum of dt, and from the same decays its end state, or the gradient of its first state, or both."""
    at = _locate(height, width, steps, chunks, layout)
    streams = _streams(u, delta, B, C, u if dy is None else dy, at, layout)
    offset, rate = _load_weight(bias, at, layout), _load_rates(A, at, layout)
    h = [tl.zeros_like(part) for part in rate]
    g, kept = h, [part + 1 for part in h]
    total = tl.zeros_like(offset)
    for first in range(at.start, at.stop, UNROLL):
        tokens = _read_from(first, UNROLL, streams, at, layout)
        for i in tl.static_range(UNROLL):
            token = _Token(*tokens[i])
            dt = _step(token, offset, layout)
            total += dt
            decay = _decays(dt, rate)
            if states is not None:
                h = _plus_outer(_times(h, decay), token.B, dt * token.x)
            if dstates is not None:
                kept = _times(kept, decay)
                g = _plus_scaled(g, [part * token.C for part in kept], tl.where(token.live, token.dout, 0.0))
    tl.store(elapsed + (at.sequence * chunks + at.chunk) * layout.channels + at.channel, total, at.real)
    if states is not None:
        _store_states(states, at.sequence * (chunks + 1) + at.chunk + 1, layout.states, h, at, layout)
    if dstates is not None:
        _store_states(dstates, at.sequence * (chunks + 1) + chunks - at.chunk, layout.states, g, at, layout)


@triton.jit
def _read_summaries(
    first: tl.tensor, stop: tl.tensor, tables: tl.tuple, real: tl.tensor, backwards: tl.tensor, chunks: tl.tensor,
    layout: Layout,
) -> tl.tuple:  # fmt: skip
    """From `stop` on no time passes and nothing is added."""
    summaries = ()
    for i in tl.static_range(UNROLL):
        slot = first + i
        place, live = tables[0] + (slot + 1) * (layout.channels * layout.states), slot < stop
        time = tl.load(tables[1] + tl.where(backwards, chunks - 1 - slot, slot) * layout.channels, live, 0.0)
        summaries += ((place, live & real, time, tl.load(place, live & real, 0.0)),)
    return summaries


@kernel
def carry(
    A: tl.tensor, states: tl.tensor, dstates: tl.tensor, elapsed: tl.tensor, last: tl.tensor, dlast: tl.tensor,
    chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    """Scans one channel's summaries in place, in 32 segments side by side.

    Axis 1 of the grid splits the states. Given both them and their gradients, axis 2 is 1 for the gradients.
    """
    program = tl.program_id(0).to(tl.int64)
    sequence, channel = program // layout.channels, program % layout.channels
    segment, n = tl.arange(0, _SEGMENTS)[:, None], tl.program_id(1) * CARRIED_STATES + tl.arange(0, CARRIED_STATES)
    n = n[None, :]
    real, backwards = below(n, layout.states, CARRIED_STATES), tl.program_id(2) == (0 if states is None else 1)
    weights = program % (layout.groups * layout.channels) * layout.all_states + n
    rate = _rate(tl.load(A + weights, real, 0.0).to(tl.float32), layout)
    initial = tl.zeros_like(rate)
    if dlast is not None:
        initial = tl.load(dlast + program * layout.all_states + n, real & backwards, 0.0).to(tl.float32)
    table = dstates if states is None else states
    if dstates is not None:  # noqa: SIM102
        if backwards:
            table = dstates
    table += (sequence * (chunks + 1) * layout.channels + channel) * layout.states
    tables = (table + n, elapsed + sequence * chunks * layout.channels + channel)
    tl.store(table + n, initial, real)
    span = tl.cdiv(chunks, _SEGMENTS)
    first = segment.to(tl.int64) * span
    stop = tl.minimum(first + span, chunks)
    h, total = tl.where(segment == 0, initial, 0.0), tl.zeros(segment.shape, tl.float32)
    for index in range(0, span, UNROLL):
        summaries = _read_summaries(first + index, stop, tables, real, backwards, chunks, layout)
        for i in tl.static_range(UNROLL):
            h, total = tl.exp2(summaries[i][2] * rate) * h + summaries[i][3], total + summaries[i][2]
    for level in tl.static_range(_CARRY_LEVELS):
        earlier, reaches = tl.maximum(segment - (1 << level), 0), segment >= (1 << level)
        h += tl.where(reaches, tl.exp2(total * rate) * tl.gather(h, tl.broadcast_to(earlier, h.shape), 0), 0.0)
        total += tl.where(reaches, tl.gather(total, earlier, 0), 0.0)
    h = tl.where(segment == 0, initial, tl.gather(h, tl.broadcast_to(tl.maximum(segment - 1, 0), h.shape), 0))
    for index in range(0, span, UNROLL):
        summaries = _read_summaries(first + index, stop, tables, real, backwards, chunks, layout)
        for i in tl.static_range(UNROLL):
            h = tl.exp2(summaries[i][2] * rate) * h + summaries[i][3]
            tl.store(summaries[i][0], h, summaries[i][1])
    if last is not None:
        tl.store(last + program * layout.all_states + n + 0 * segment, h, real & (segment == _SEGMENTS - 1))


@kernel
def replay(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, skip: tl.tensor, bias: tl.tensor,
    states: tl.tensor, y: tl.tensor,
    height: tl.int32, width: tl.int32, steps: tl.int32, chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    at = _locate(height, width, steps, chunks, layout)
    offset, direct, rate = _load_weight(bias, at, layout), _load_weight(skip, at, layout), _load_rates(A, at, layout)
    h = _load_states(states, at.sequence * (chunks + 1) + at.chunk, layout.states, at, layout)
    streams, to_y = _streams(u, delta, B, C, u, at, layout), _channels_of(y, layout.groups, at, layout)
    for first in range(at.start, at.stop, UNROLL):
        tokens = _read_from(first, UNROLL, streams, at, layout)
        for i in tl.static_range(UNROLL):
            token = _Token(*tokens[i])
            dt = _step(token, offset, layout)
            h = _plus_outer(_times(h, _decays(dt, rate)), token.B, dt * token.x)
            out = over_states([part * token.C for part in h])
            if not layout.adds:
                out += direct * token.x
            _store(to_y, token, out, layout.adds)


@kernel
def differentiate(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, skip: tl.tensor, bias: tl.tensor,
    dy: tl.tensor, states: tl.tensor, dstates: tl.tensor, pending: tl.tensor, du: tl.tensor, ddelta: tl.tensor,
    dA: tl.tensor, dB: tl.tensor, dC: tl.tensor, dskip: tl.tensor, dbias: tl.tensor,
    height: tl.int32, width: tl.int32, steps: tl.int32, chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    """Every gradient from one sweep each way, with no state stored.

    With p the decayed state, b the token's input and g the gradient that reaches its state from later tokens, the
    gradient of the log decay obeys e_t = e_(t+1) + C dy p - g b, and ends in (g + C dy) p. Each term shrinks with the
    decay, as e does, so fast decay cancels no digits. The first sweep leaves its part of ddelta in `pending`, which
    may be `ddelta` itself. dB and dC get a term for each block of channels; dA, dskip and dbias one for each chunk.
    """
    at = _locate(height, width, steps, chunks, layout)
    streams, to_pending = _streams(u, delta, B, C, dy, at, layout), _channels_of(pending, layout.groups, at, layout)
    to_du, to_ddelta = _channels_of(du, layout.groups, at, layout), _channels_of(ddelta, layout.groups, at, layout)
    to_dB, to_dC = _terms_of(dB, at, layout), _terms_of(dC, at, layout)
    offset, direct, rate = _load_weight(bias, at, layout), _load_weight(skip, at, layout), _load_rates(A, at, layout)
    slot, rounds = at.sequence * (chunks + 1), tl.cdiv(at.stop - at.start, BACKWARD_UNROLL)
    h = _load_states(states, slot + at.chunk, layout.states, at, layout)
    p, dlog, time = h, [tl.zeros_like(part) for part in h], tl.zeros_like(offset)
    for last in range(at.stop - 1 - (rounds - 1) * BACKWARD_UNROLL, at.stop, BACKWARD_UNROLL):
        tokens = _read_back_from(last, BACKWARD_UNROLL, streams, at, layout)
        for i in tl.static_range(BACKWARD_UNROLL):
            token = _Token(*tokens[BACKWARD_UNROLL - 1 - i])
            dt = _step(token, offset, layout)
            time += dt
            p = _times(h, _decays(dt, rate))
            h, seen = _plus_outer(p, token.B, dt * token.x), [part * token.C for part in p]
            dlog = _plus_scaled(dlog, seen, time * token.dout)
            _store(to_dC, token, over_channels(h, spread(token.dout, layout.team)))
            _store(to_pending, token, token.dout * over_states(_times(seen, rate)))
    g = _load_states(dstates, slot + chunks - 1 - at.chunk, layout.states, at, layout)
    dlog, through_decay = _plus_scaled(dlog, _times(g, p), time), over_states(_times(_times(g, p), rate))
    skip_sum, bias_sum = tl.zeros_like(offset), tl.zeros_like(offset)
    tl.debug_barrier()
    for done in range(0, at.stop - at.start, BACKWARD_UNROLL):
        tokens = _read_back_from(at.stop - 1 - done, BACKWARD_UNROLL, streams, at, layout)
        own_parts = [_load(to_pending, each[0]) for each in tokens]
        for i in tl.static_range(BACKWARD_UNROLL):
            token = _Token(*tokens[i])
            dt, dout = _step(token, offset, layout), tl.where(token.live, token.dout, 0.0)
            drive, written = dt * token.x, [part * token.B for part in g]
            undone = tl.where(done + i == 0, 0.0, -drive)
            through_decay = through_decay + own_parts[i] + undone * over_states(_times(written, rate))
            dlog = _plus_scaled(dlog, written, time * undone)
            g = _plus_outer(g, token.C, dout)
            ddrive = over_states([part * token.B for part in g])
            ddt = through_decay * (1 / LOG2_E) + token.x * ddrive
            if layout.softplus:
                ddt *= sigmoid(token.delta + offset)
            _store(to_dB, token, over_channels(g, spread(drive, layout.team)))
            _store(to_du, token, dt * ddrive if layout.adds else dt * ddrive + direct * dout, layout.adds)
            _store(to_ddelta, token, ddt, layout.adds)
            g = _times(g, _decays(dt, rate))
            time -= dt
            skip_sum += dout * token.x
            bias_sum += tl.where(token.live, ddt, 0.0)
    entry = (at.batch * chunks + at.chunk) * layout.groups + at.group
    if layout.logarithmic:
        dlog = _times(dlog, [part * (1 / LOG2_E) for part in rate])
    _store_states(dA, entry, layout.all_states, dlog, at, layout)
    tl.store(dskip + entry * layout.channels + at.channel, skip_sum, at.real)
    _put(dbias + entry * layout.channels + at.channel, bias_sum, at.real, layout.adds)
