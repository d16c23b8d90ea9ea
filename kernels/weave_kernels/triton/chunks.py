"""The scan's kernels. One warp takes 32 channels and up to 16 states through one chunk of tokens.

`summarise` runs each chunk from a zero state, `carry` turns those summaries into every chunk's true incoming state,
and `replay` or `differentiate` runs the chunks again. Nothing is added atomically, so every run gives the same bits.

States are `[sequences, chunks + 1, channels, states]`, the state before each chunk and after the last. Their
gradients have the same shape and start from the far end. A state is held as a tuple of `[32, 4]` slices: on every
supported Triton that keeps a channel within one thread, with no shuffles and no shared memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weave_kernels.triton.functions import LOG2_E, softplus

LANES = tl.constexpr(32)
_SLICE = tl.constexpr(4)
_UNROLL = tl.constexpr(4)
_SEGMENTS, _CARRY_LEVELS = tl.constexpr(32), tl.constexpr(5)

kernel = triton.jit(do_not_specialize=["height", "width", "steps", "chunks"])


class Layout(NamedTuple):
    """Compile-time facts. Each field is a `tl.constexpr`. All tensors are contiguous."""

    groups: Any
    channels: Any
    states: Any
    padded_states: Any
    directions: Any
    softplus: Any
    u_groups: Any  # 1 if all directions read the same u.


class _Place(NamedTuple):
    sequence: Any
    chunk: Any
    group: Any
    block: Any
    channel: Any  # [32, 1]
    first_row: Any
    start: Any
    stop: Any
    height: Any
    width: Any


@triton.jit
def _locate(height: tl.tensor, width: tl.tensor, steps: tl.tensor, chunks: tl.tensor, layout: Layout) -> _Place:
    """Programs that read the same tokens are neighbours, so that they meet in the cache."""
    blocks: tl.constexpr = (layout.channels + LANES - 1) // LANES
    program = tl.program_id(0)
    block, group = program % blocks, program // blocks % layout.groups
    run = program // (blocks * layout.groups)
    batch, chunk = (run // chunks).to(tl.int64), run % chunks
    channel = block * LANES + tl.arange(0, LANES)[:, None]
    length, start = height * width, chunk * steps
    stop = start + tl.minimum(steps, length - start)
    return _Place(
        batch * layout.groups + group, chunk, group, block, channel, batch * length, start, stop, height, width
    )


@triton.jit
def _row(step: tl.tensor, at: _Place, layout: Layout) -> tl.tensor:
    """The token that this direction reads at `step`, counted through the whole batch."""
    if layout.directions == 4:
        step = tl.where(at.group % 2 == 1, step % at.height * at.width + step // at.height, step)
    if layout.directions > 1:
        step = tl.where(2 * at.group >= layout.directions, at.height * at.width - 1 - step, step)
    return at.first_row + step


@triton.jit
def _load_states(table: tl.tensor, entry: tl.tensor, n: tl.tensor, at: _Place, layout: Layout) -> tl.tensor:
    """States `n` of a `[entries, channels, states]` table."""
    inside = (at.channel < layout.channels) & (n < layout.states)
    return tl.load(table + (entry * layout.channels + at.channel) * layout.states + n, inside, 0.0).to(tl.float32)


@triton.jit
def _store_states(
    table: tl.tensor, entry: tl.tensor, n: tl.tensor, value: tl.tensor, at: _Place, layout: Layout
) -> None:
    inside = (at.channel < layout.channels) & (n < layout.states)
    tl.store(table + (entry * layout.channels + at.channel) * layout.states + n, value, inside)


@triton.jit
def _load_channels(table: tl.tensor, entry: tl.tensor, live: tl.tensor, at: _Place, layout: Layout) -> tl.tensor:
    return tl.load(table + entry * layout.channels + at.channel, live & (at.channel < layout.channels), 0.0).to(
        tl.float32
    )


@triton.jit
def _store_channels(
    table: tl.tensor, entry: tl.tensor, value: tl.tensor, live: tl.tensor, at: _Place, layout: Layout
) -> None:
    tl.store(table + entry * layout.channels + at.channel, value, live & (at.channel < layout.channels))


@triton.jit
def _load_coupling(table: tl.tensor, entry: tl.tensor, n: tl.tensor, live: tl.tensor, layout: Layout) -> tl.tensor:
    """States `n` of one token's B or C."""
    return tl.load(table + entry * layout.states + n, live & (n < layout.states), 0.0).to(tl.float32)


@triton.jit
def _read_token(
    step: tl.tensor, u: tl.tensor, delta: tl.tensor, bias: tl.tensor, at: _Place, layout: Layout
) -> tl.tuple:
    """Past the chunk's end dt is 0, which leaves the state as it is."""
    row, live = _row(step, at, layout), step < at.stop
    entry = row * layout.groups + at.group
    x = _load_channels(u, row if layout.u_groups == 1 else entry, live, at, layout)
    raw = _load_channels(delta, entry, live, at, layout) + bias
    dt = softplus(raw) if layout.softplus else raw
    return entry, live, x, raw, tl.where(live, dt, 0.0)


@triton.jit
def _slices(layout: Layout) -> tl.tuple:
    slices = ()
    for first in tl.static_range(0, layout.padded_states, _SLICE):
        slices += (first + tl.arange(0, _SLICE)[None, :],)
    return slices


@kernel
def summarise(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, bias: tl.tensor, dy: tl.tensor,
    states: tl.tensor, dstates: tl.tensor, elapsed: tl.tensor,
    height: tl.int32, width: tl.int32, steps: tl.int32, chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    """Each chunk's end state and sum of dt. Given `dy`, the same decays also give the gradient of its first state."""
    at, slices = _locate(height, width, steps, chunks, layout), _slices(layout)
    offset = _load_channels(bias, at.group, True, at, layout)
    rate = [_load_states(A, at.group, n, at, layout) * LOG2_E for n in slices]
    h = [tl.zeros_like(part) for part in rate]
    g, kept = h, [part + 1 for part in h]
    total = tl.zeros_like(offset)
    for first in range(at.start, at.stop, _UNROLL):
        for step in tl.static_range(_UNROLL):
            entry, live, x, _, dt = _read_token(first + step, u, delta, offset, at, layout)
            total += dt
            if dy is not None:
                dout = _load_channels(dy, entry, live, at, layout)
            next_h, next_g, next_kept = (), (), ()
            for i in tl.static_range(len(slices)):
                decay = tl.exp2(dt * rate[i])
                next_h += (decay * h[i] + dt * x * _load_coupling(B, entry, slices[i], live, layout),)
                if dy is not None:
                    next_kept += (kept[i] * decay,)
                    next_g += (g[i] + next_kept[i] * dout * _load_coupling(C, entry, slices[i], live, layout),)
            h = next_h
            if dy is not None:
                g, kept = next_g, next_kept
    _store_channels(elapsed, at.sequence * chunks + at.chunk, total, True, at, layout)
    for i in tl.static_range(len(slices)):
        _store_states(states, at.sequence * (chunks + 1) + at.chunk + 1, slices[i], h[i], at, layout)
        if dy is not None:
            _store_states(dstates, at.sequence * (chunks + 1) + chunks - at.chunk, slices[i], g[i], at, layout)


@triton.jit
def _read_summary(
    slot: tl.tensor,
    states: tl.tensor,
    elapsed: tl.tensor,
    real: tl.tensor,
    backwards: tl.tensor,
    chunks: tl.tensor,
    layout: Layout,
) -> tl.tuple:
    """Past the last chunk no time passes and nothing is added."""
    summary, live = states + (slot + 1) * (layout.channels * layout.states), slot < chunks
    time = tl.load(elapsed + tl.where(backwards, chunks - 1 - slot, slot) * layout.channels, live, 0.0)
    return summary, live & real, time, tl.load(summary, live & real, 0.0)


@kernel
def carry(
    A: tl.tensor, states: tl.tensor, dstates: tl.tensor, elapsed: tl.tensor, last: tl.tensor, dlast: tl.tensor,
    chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    """Scans one channel's summaries in place, in 32 segments side by side. Axis 1 of the grid takes the gradients."""
    program = tl.program_id(0).to(tl.int64)
    sequence, channel = program // layout.channels, program % layout.channels
    segment, n = tl.arange(0, _SEGMENTS)[:, None], tl.arange(0, layout.padded_states)[None, :]
    real, backwards = n < layout.states, tl.program_id(1) == 1
    weights = program % (layout.groups * layout.channels) * layout.states + n
    rate = tl.load(A + weights, real, 0.0).to(tl.float32) * LOG2_E
    initial = tl.zeros_like(rate)
    if dstates is not None:
        initial = tl.load(dlast + program * layout.states + n, real & backwards, 0.0)
        if backwards:
            states = dstates
    states += (sequence * (chunks + 1) * layout.channels + channel) * layout.states + n
    elapsed += sequence * chunks * layout.channels + channel
    tl.store(states, initial, real)
    span = tl.cdiv(chunks, _SEGMENTS)
    first = segment.to(tl.int64) * span
    h, total = tl.where(segment == 0, initial, 0.0), tl.zeros(segment.shape, tl.float32)
    for index in tl.range(span, loop_unroll_factor=_UNROLL):
        _, _inside, time, added = _read_summary(first + index, states, elapsed, real, backwards, chunks, layout)
        h, total = tl.exp2(time * rate) * h + added, total + time
    for level in tl.static_range(_CARRY_LEVELS):
        earlier, reaches = tl.maximum(segment - (1 << level), 0), segment >= (1 << level)
        h += tl.where(reaches, tl.exp2(total * rate) * tl.gather(h, tl.broadcast_to(earlier, h.shape), 0), 0.0)
        total += tl.where(reaches, tl.gather(total, earlier, 0), 0.0)
    h = tl.where(segment == 0, initial, tl.gather(h, tl.broadcast_to(tl.maximum(segment - 1, 0), h.shape), 0))
    for index in range(span):
        summary, inside, time, added = _read_summary(first + index, states, elapsed, real, backwards, chunks, layout)
        h = tl.exp2(time * rate) * h + added
        tl.store(summary, h, inside)
    if last is not None:
        tl.store(last + program * layout.states + n + 0 * segment, h, real & (segment == _SEGMENTS - 1))


@kernel
def replay(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, skip: tl.tensor, bias: tl.tensor,
    states: tl.tensor, y: tl.tensor,
    height: tl.int32, width: tl.int32, steps: tl.int32, chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    at, slices = _locate(height, width, steps, chunks, layout), _slices(layout)
    offset, direct = _load_channels(bias, at.group, True, at, layout), _load_channels(skip, at.group, True, at, layout)
    rate = [_load_states(A, at.group, n, at, layout) * LOG2_E for n in slices]
    h = [_load_states(states, at.sequence * (chunks + 1) + at.chunk, n, at, layout) for n in slices]
    for first in range(at.start, at.stop, _UNROLL):
        outputs = ()
        for step in tl.static_range(_UNROLL):
            entry, live, x, _, dt = _read_token(first + step, u, delta, offset, at, layout)
            next_h, seen = (), tl.zeros_like(rate[0])
            for i in tl.static_range(len(slices)):
                next_h += (tl.exp2(dt * rate[i]) * h[i] + dt * x * _load_coupling(B, entry, slices[i], live, layout),)
                seen += next_h[i] * _load_coupling(C, entry, slices[i], live, layout)
            h = next_h
            outputs += ((entry, tl.sum(seen, 1, keep_dims=True) + direct * x, live),)
        # Stored last, since a load cannot move above a store.
        for step in tl.static_range(_UNROLL):
            _store_channels(y, outputs[step][0], outputs[step][1], outputs[step][2], at, layout)


@kernel
def differentiate(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, skip: tl.tensor, bias: tl.tensor,
    dy: tl.tensor, states: tl.tensor, dstates: tl.tensor, du: tl.tensor, ddelta: tl.tensor, dB: tl.tensor,
    dC: tl.tensor, dskip: tl.tensor, dbias: tl.tensor,
    height: tl.int32, width: tl.int32, steps: tl.int32, chunks: tl.int32, layout: Layout,
) -> None:  # fmt: skip
    """Every gradient from one sweep each way, with no state stored.

    With p the decayed state, b the token's input and g the gradient that reaches its state from later tokens, the
    gradient of the log decay obeys e_t = e_(t+1) + C dy p - g b. Both terms shrink with the decay, as e does, so fast
    decay cancels no digits. dB and dC get one entry per block of channels, dskip and dbias one per chunk, and the
    chunk's share of dA replaces its incoming state.
    """
    blocks: tl.constexpr = (layout.channels + LANES - 1) // LANES
    at, n = _locate(height, width, steps, chunks, layout), tl.arange(0, layout.padded_states)[None, :]
    offset, direct = _load_channels(bias, at.group, True, at, layout), _load_channels(skip, at.group, True, at, layout)
    slot, own = at.sequence * (chunks + 1), at.block * layout.states + n
    rate, h = _load_states(A, at.group, n, at, layout), _load_states(states, slot + at.chunk, n, at, layout)
    dA, time = tl.zeros_like(rate), tl.zeros_like(offset)
    for step in range(at.start, at.stop):
        entry, _, x, _, dt = _read_token(step, u, delta, offset, at, layout)
        dout = _load_channels(dy, entry, True, at, layout)
        h *= tl.exp2(dt * LOG2_E * rate)
        read = h * _load_coupling(C, entry, n, True, layout)
        h += dt * x * _load_coupling(B, entry, n, True, layout)
        time += dt
        dA += time * dout * read
        tl.store(dC + entry * (blocks * layout.states) + own, tl.sum(h * dout, 0, keep_dims=True), n < layout.states)
        _store_channels(ddelta, entry, dout * tl.sum(read * rate, 1, keep_dims=True), True, at, layout)
    g = _load_states(dstates, slot + chunks - 1 - at.chunk, n, at, layout)
    dA += time * g * h
    through_decay = tl.sum(g * h * rate, 1, keep_dims=True)
    skip_sum, bias_sum = tl.zeros_like(offset), tl.zeros_like(offset)
    tl.debug_barrier()
    for back in range(at.stop - at.start):
        entry, _, x, raw, dt = _read_token(at.stop - 1 - back, u, delta, offset, at, layout)
        dout, into = _load_channels(dy, entry, True, at, layout), _load_coupling(B, entry, n, True, layout)
        written = g * into
        through_decay += _load_channels(ddelta, entry, True, at, layout) - dt * x * tl.sum(
            written * rate, 1, keep_dims=True
        )
        dA -= time * dt * x * written
        g += dout * _load_coupling(C, entry, n, True, layout)
        ddrive = tl.sum(g * into, 1, keep_dims=True)
        ddt = through_decay + x * ddrive
        if layout.softplus:
            ddt *= tl.sigmoid(raw)
        tl.store(
            dB + entry * (blocks * layout.states) + own, tl.sum(g * (dt * x), 0, keep_dims=True), n < layout.states
        )
        _store_channels(du, entry, dt * ddrive + direct * dout, True, at, layout)
        _store_channels(ddelta, entry, ddt, True, at, layout)
        g *= tl.exp2(dt * LOG2_E * rate)
        time -= dt
        skip_sum += dout * x
        bias_sum += ddt
    _store_states(states, slot + at.chunk, n, dA, at, layout)
    _store_channels(dskip, at.sequence * chunks + at.chunk, skip_sum, True, at, layout)
    _store_channels(dbias, at.sequence * chunks + at.chunk, bias_sum, True, at, layout)
