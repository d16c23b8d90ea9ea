"""The two-way scan as matrix products: inside a chunk tokens attend to each other, and between chunks a state passes.

`projected` has the tokens before their SiLU. `steps` is `[chunks, heads, 4, CHUNK]`: dt, its slope, and the halvings of
a state from the chunk's start to just before each token and through it. `states` is `[chunks, heads, 2, states,
width]`: what leaves each chunk towards the later ones, and towards the earlier. Their gradients pass in the same way.
"""

import triton
import triton.language as tl

from weave_kernels.triton.functions import LOG2_E, sigmoid, silu, silu_slope, softplus
from weave_kernels.triton.tiles import block_from, exists, operand, product, read, write
from weave_kernels.triton.weave2.description import CHUNK, NARROW, Shape, kernel, rows_of

CARRIED = tl.constexpr(32)  # Chunks at a time, and floats of a state for each program.
_FORGOTTEN = tl.constexpr(40.0)  # More halvings leave no less of a state, but would cost their sums the digits.


@triton.jit
def _plus(total: tl.tensor, a: tl.tensor, b: tl.tensor, shape: Shape) -> tl.tensor:
    return product(operand(a, shape.precision), operand(b, shape.precision), total, shape.precision)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, shape: Shape) -> tl.tensor:
    return _plus(tl.zeros((a.shape[0], b.shape[1]), tl.float32), a, b, shape)


@triton.jit
def _narrow(plane: tl.tensor, chunk: tl.tensor, first: tl.tensor, pitch: tl.constexpr, shape: Shape) -> tl.tensor:
    return read(plane + first, rows_of(chunk, shape), True, block_from(0, NARROW), NARROW, pitch)


@triton.jit
def _write_narrow(
    plane: tl.tensor, chunk: tl.tensor, first: tl.tensor, pitch: tl.constexpr, x: tl.tensor, shape: Shape
) -> None:
    write(plane + first, rows_of(chunk, shape), True, block_from(0, NARROW), NARROW, pitch, x)


@triton.jit
def _activated(projected: tl.tensor, chunk: tl.tensor, first: tl.tensor, shape: Shape) -> tl.tensor:
    return silu(_narrow(projected, chunk, first, shape.content, shape))


@triton.jit
def _couplings(projected: tl.tensor, chunk: tl.tensor, n: tl.tensor, shape: Shape) -> tl.tuple:
    """B and C."""
    first = 2 * shape.scanned + n
    return _activated(projected, chunk, first, shape), _activated(projected, chunk, first + shape.states, shape)


@triton.jit
def _steps_of(steps: tl.tensor, chunk: tl.tensor, head: tl.tensor, shape: Shape) -> tl.tensor:
    return steps + (tl.cast(chunk, tl.int64) * shape.heads + head) * (4 * CHUNK)


@triton.jit
def write_steps(
    steps: tl.tensor, chunk: tl.tensor, head: tl.tensor, x: tl.tensor, live: tl.tensor, shape: Shape
) -> None:
    """`x` has a column for each head."""
    place, real = _steps_of(steps, chunk, head, shape) + tl.arange(0, CHUNK)[:, None], exists(head, shape.heads)
    dt = tl.where(live, softplus(x), 0.0)
    halvings = tl.minimum(dt * LOG2_E, _FORGOTTEN)
    through = tl.cumsum(halvings, 0)
    tl.store(place, dt, real)
    tl.store(place + CHUNK, tl.where(live, sigmoid(x), 0.0), real)
    tl.store(place + 2 * CHUNK, through - halvings, real)
    tl.store(place + 3 * CHUNK, through, real)


@triton.jit
def _whole(own_steps: tl.tensor) -> tl.tensor:
    return tl.load(own_steps + 4 * CHUNK - 1)


@triton.jit
def _along(own_steps: tl.tensor, token: tl.tensor) -> tl.tuple:
    """dt and both counts of halvings, as a row or a column."""
    return tl.load(own_steps + token), tl.load(own_steps + 2 * CHUNK + token), tl.load(own_steps + 3 * CHUNK + token)


@triton.jit
def _leaving(own_steps: tl.tensor) -> tl.tuple:
    """What is left, at the chunk's end and at its start, of what each token writes."""
    _, before, through = _along(own_steps, tl.arange(0, CHUNK)[:, None])
    return tl.exp2(through - _whole(own_steps)), tl.exp2(-before)


@triton.jit
def _arriving(own_steps: tl.tensor) -> tl.tuple:
    """What is left, at each token, of the states from the earlier chunks and from the later."""
    _, before, through = _along(own_steps, tl.arange(0, CHUNK)[:, None])
    return tl.exp2(-through), tl.exp2(before - _whole(own_steps))


@triton.jit
def _attention(projected: tl.tensor, own_steps: tl.tensor, chunk: tl.tensor, shape: Shape) -> tl.tuple:
    """From the token of a column to that of a row: C B, what is left of it, and dt. Both ways read a token's own."""
    to, source = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for n in range(0, shape.states, NARROW):
        B, C = _couplings(projected, chunk, n, shape)
        scores = _plus(scores, C, tl.trans(B), shape)
    _, before, through = _along(own_steps, to)
    dt, source_before, source_through = _along(own_steps, source)
    left = tl.exp2(tl.minimum(source_through - through, before - source_before))
    return scores, tl.where(to == source, 2.0, left), dt


@triton.jit
def _state_of(states: tl.tensor, chunk: tl.tensor, head: tl.tensor, way: tl.tensor, shape: Shape) -> tl.tensor:
    return states + ((tl.cast(chunk, tl.int64) * shape.heads + head) * 2 + way) * (shape.states * shape.head_width)


@triton.jit
def _block(n: tl.tensor, p: tl.tensor, shape: Shape) -> tl.tensor:
    return (n + tl.arange(0, NARROW)[:, None]) * shape.head_width + block_from(p, NARROW)


@triton.jit
def _incoming(states: tl.tensor, at: tl.tuple, n: tl.tensor, p: tl.tensor, shape: Shape) -> tl.tuple:
    """A block of the state from the earlier chunks, and of that from the later."""
    chunk, head, per_image = at
    index, block = chunk % per_image, _block(n, p, shape)
    earlier = tl.load(_state_of(states, chunk - 1, head, 0, shape) + block, index > 0, 0.0)
    return earlier, tl.load(_state_of(states, chunk + 1, head, 1, shape) + block, index < per_image - 1, 0.0)


@triton.jit
def summarise(
    projected: tl.tensor, steps: tl.tensor, dy: tl.tensor, states: tl.tensor, chunk: tl.tensor, shape: Shape
) -> None:
    """What the chunk's own tokens add to the states or, given `dy`, to their gradients."""
    for head in range(shape.heads):
        own_steps = _steps_of(steps, chunk, head, shape)
        if dy is None:
            dt = tl.load(own_steps + tl.arange(0, CHUNK)[:, None])
            to_later, to_earlier = _leaving(own_steps)
            to_later, to_earlier = to_later * dt, to_earlier * dt
        else:
            to_earlier, to_later = _arriving(own_steps)
        for p in range(0, shape.head_width, NARROW):
            if dy is None:
                x = _activated(projected, chunk, head * shape.head_width + p, shape)
            else:
                x = _narrow(dy, chunk, head * shape.head_width + p, shape.scanned, shape)
            for n in range(0, shape.states, NARROW):
                key = tl.trans(_couplings(projected, chunk, n, shape)[0 if dy is None else 1])
                block = _block(n, p, shape)
                tl.store(_state_of(states, chunk, head, 0, shape) + block, _dot(key, x * to_later, shape))
                tl.store(_state_of(states, chunk, head, 1, shape) + block, _dot(key, x * to_earlier, shape))


@kernel
def carry(steps: tl.tensor, states: tl.tensor, per_image: tl.int32, shape: Shape) -> None:
    """Adds to each chunk's states what is left of those that reach it. An image of two chunks has no need of it."""
    blocks: tl.constexpr = shape.states * shape.head_width // CARRIED
    scan, column = tl.program_id(0) // blocks, block_from(tl.program_id(0) % blocks * CARRIED, CARRIED)
    way, head, image = scan % 2, scan // 2 % shape.heads, scan // (2 * shape.heads)
    row = tl.arange(0, CARRIED)
    state = tl.zeros((CARRIED,), tl.float32)
    for first in range(0, per_image, CARRIED):
        live = first + row < per_image
        chunk = image * per_image + tl.where(way == 0, first + row, per_image - 1 - first - row)
        place = _state_of(states, chunk[:, None], head, way, shape) + column
        added = tl.load(place, live[:, None], 0.0)
        whole = tl.load(_steps_of(steps, chunk, head, shape) + 4 * CHUNK - 1, live, 0.0)
        through = tl.cumsum(tl.minimum(whole, _FORGOTTEN), 0)
        left = tl.exp2(tl.where(row[:, None] >= row, through - through[:, None], -float("inf")))
        found = tl.dot(left, added, tl.exp2(-through)[:, None] * state, input_precision="ieee")
        tl.store(place, found, live[:, None])
        state = tl.sum(tl.where(row[:, None] == CARRIED - 1, found, 0.0), 0)


@triton.jit
def scan(projected: tl.tensor, steps: tl.tensor, states: tl.tensor, y: tl.tensor, at: tl.tuple, shape: Shape) -> None:
    """`at` is the chunk, the head, and the chunks in an image."""
    chunk, head = at[0], at[1]
    own_steps = _steps_of(steps, chunk, head, shape)
    scores, left, dt = _attention(projected, own_steps, chunk, shape)
    attention = scores * left * dt
    of_earlier, of_later = _arriving(own_steps)
    for p in range(0, shape.head_width, NARROW):
        u = _activated(projected, chunk, head * shape.head_width + p, shape)
        total = _plus(u, attention, u, shape)
        for n in range(0, shape.states, NARROW):
            C = _couplings(projected, chunk, n, shape)[1]
            earlier, later = _incoming(states, at, n, p, shape)
            total += of_earlier * _dot(C, earlier, shape) + of_later * _dot(C, later, shape)
        _write_narrow(y, chunk, head * shape.head_width + p, shape.scanned, total, shape)


@kernel
def scan_back(
    projected: tl.tensor, steps: tl.tensor, states: tl.tensor, dstates: tl.tensor, dy: tl.tensor,
    dprojected: tl.tensor, dcouplings: tl.tensor, dsteps: tl.tensor, per_image: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """One head of one chunk. Fills u's columns of `dprojected`, and the head's terms of dB and dC, and of `dsteps`."""
    chunk, head = tl.program_id(0) // shape.heads, tl.program_id(0) % shape.heads
    at, own_steps, first = (chunk, head, per_image), _steps_of(steps, chunk, head, shape), head * shape.head_width
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    scores, left, dt = _attention(projected, own_steps, chunk, shape)
    attention, own_dt = scores * left * dt, tl.load(own_steps + row)
    to_later, to_earlier = _leaving(own_steps)

    dattention = tl.zeros((CHUNK, CHUNK), tl.float32)
    for p in range(0, shape.head_width, NARROW):
        x, d = (
            _narrow(projected, chunk, first + p, shape.content, shape),
            _narrow(dy, chunk, first + p, shape.scanned, shape),
        )
        dattention = _plus(dattention, d, tl.trans(silu(x)), shape)
        du = _plus(d, tl.trans(attention), d, shape)
        for n in range(0, shape.states, NARROW):
            B = _couplings(projected, chunk, n, shape)[0]
            dearlier, dlater = _incoming(dstates, at, n, p, shape)
            du += own_dt * (to_later * _dot(B, dlater, shape) + to_earlier * _dot(B, dearlier, shape))
        _write_narrow(dprojected, chunk, first + p, shape.content, du * silu_slope(x), shape)

    # A step weakens all that passes its token. Those terms are summed as they are: differences of running sums would
    # cancel. `ddt` has a column for each step, and is summed over its rows at the end.
    ddt = dattention * left * scores
    passing, dscores = ddt * dt, dattention * left * dt
    ddt -= tl.where(row >= column, _dot(passing, tl.where(row < column, 1.0, 0.0), shape), 0.0)
    ddt -= tl.where(row <= column, _dot(passing, tl.where(row > column, 1.0, 0.0), shape), 0.0)

    of_earlier, of_later = _arriving(own_steps)
    zero, across = tl.zeros((CHUNK, NARROW), tl.float32), tl.zeros((NARROW, NARROW), tl.float32)
    before, own, after = zero, zero, zero  # For the steps of the tokens before a row's, for its own, and after it.
    for n in range(0, shape.states, NARROW):
        read_earlier, read_later, for_earlier, for_later = zero, zero, zero, zero
        for p in range(0, shape.head_width, NARROW):
            u, d = _activated(projected, chunk, first + p, shape), _narrow(dy, chunk, first + p, shape.scanned, shape)
            earlier, later = _incoming(states, at, n, p, shape)
            dearlier, dlater = _incoming(dstates, at, n, p, shape)
            read_earlier, read_later = (
                _plus(read_earlier, d, tl.trans(earlier), shape),
                _plus(read_later, d, tl.trans(later), shape),
            )
            for_earlier, for_later = (
                _plus(for_earlier, u, tl.trans(dearlier), shape),
                _plus(for_later, u, tl.trans(dlater), shape),
            )
            across += earlier * dlater + later * dearlier
        read_earlier, read_later = read_earlier * of_earlier, read_later * of_later
        for_earlier, for_later = for_earlier * to_earlier, for_later * to_later
        B, C = _couplings(projected, chunk, n, shape)
        before += C * read_earlier + own_dt * B * for_earlier
        after += C * read_later + own_dt * B * for_later
        own += C * (read_earlier + read_later) - B * (for_earlier + for_later)
        dB = _plus(own_dt * (for_earlier + for_later), tl.trans(dscores), C, shape)
        dC = _plus(read_earlier + read_later, dscores, B, shape)
        pitch: tl.constexpr = 2 * shape.heads * shape.states
        _write_narrow(dcouplings, chunk, 2 * head * shape.states + n, pitch, dB, shape)
        _write_narrow(dcouplings, chunk, (2 * head + 1) * shape.states + n, pitch, dC, shape)
    others = tl.where(column < row, tl.sum(before, 1, keep_dims=True), tl.sum(after, 1, keep_dims=True))
    ddt -= tl.where(column == row, tl.sum(own, 1, keep_dims=True), others)
    token = tl.arange(0, CHUNK)
    total = (tl.sum(ddt, 0) - tl.exp2(-_whole(own_steps)) * tl.sum(across)) * tl.load(own_steps + CHUNK + token)
    tl.store(dsteps + (chunk * CHUNK + token).to(tl.int64) * shape.heads + head, total)
