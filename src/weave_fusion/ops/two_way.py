"""Mamba-2's scan, read forwards and backwards. The channels of a head share one decay.

    u       [batch, tokens, heads * width]
    dt      [batch, tokens, heads]
    B, C    [batch, tokens, states]

In each direction, h = exp(-dt) h + dt u B at every token, and the output is h C. The result is u plus both outputs.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from weave_fusion.ops import backends, portable
from weave_fusion.ops.checks import is_autocasting
from weave_fusion.ops.reference import state_dtype
from weave_fusion.ops.scan import ScanInputs, scan
from weave_fusion.ops.tracing import example_size, is_fixed, zero_padded

CHUNK = 32
_RUN = 16  # chunks
_FORGOTTEN = 40.0  # A longer step leaves no less of the state, but would cost the sums of steps their digits.


def two_way_scan(u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """In float32 or wider."""
    if backends.why_no_operators() or backends.backend_for(u) == "portable":
        with torch.autocast(u.device.type, enabled=False) if is_autocasting(u) else nullcontext():
            return by_matrices(*(x.to(state_dtype(u)) for x in (u, dt, B, C)))
    return by_selective_scan(u, dt, B, C)


def by_selective_scan(u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """The definition: Mamba's scan with A = -1, and one step for all channels of a head."""
    channels = u.shape[2]
    dt = dt.repeat_interleave(channels // dt.shape[2], 2, output_size=channels)
    u, dt, B, C = (x[:, None, :, None].expand(-1, -1, -1, 2, -1) for x in (u, dt, B, C))
    A = u.new_full((2, channels, B.shape[4]), -1.0, dtype=state_dtype(u))
    skip, bias = (A.new_full((2, channels), value) for value in (0.5, 0.0))
    return scan(ScanInputs(u, dt, A, B, C, skip, bias, False, 2))[0].flatten(1, 2).sum(2)


def _states_around(log_decay: Tensor, added: Tensor) -> Tensor:
    """h before each row of h = exp(log_decay) h + added, and after the last. It is quadratic in the rows."""
    row = torch.arange(added.shape[1] + 1, device=added.device)
    distance = row.unsqueeze(1) - row.narrow(0, 0, added.shape[1])
    # Each entry is a sum of its own: a difference of two running sums would lose its digits.
    logs = (F.pad(log_decay, (0, 0, 1, 0)) * (distance > 1).to(added.dtype)).cumsum(1)
    return (logs.exp() * (distance > 0).to(added.dtype)) @ added


def _states_before(log_decay: Tensor, added: Tensor, is_folded: bool = False) -> Tensor:
    """From `[sequences, rows, 1]` and `[sequences, rows, width]`, a run of rows at a time.

    With free sizes, the runs themselves are taken at once, which costs little up to a million tokens.
    """
    (sequences, rows), width = added.shape[:2], example_size(added.shape[2])
    if rows <= 4 * _RUN if is_fixed(rows) else is_folded:
        return _states_around(log_decay, added).narrow(1, 0, rows)
    logs, terms = (portable.fold(x, _RUN).reshape(-1, _RUN, size) for x, size in ((log_decay, 1), (added, width)))
    inside, total = _states_around(logs, terms).split([_RUN, 1], 1)
    so_far, whole = F.pad(logs, (0, 0, 1, 0)).cumsum(1).split([_RUN, 1], 1)
    starts = _states_before(whole.reshape(sequences, -1, 1), total.reshape(sequences, -1, width), True)
    return (inside + so_far.exp() * starts.reshape(-1, 1, width)).reshape(sequences, -1, width).narrow(1, 0, rows)


def by_matrices(u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """With no loop: inside a chunk, tokens attend to each other; between chunks, only a state passes."""
    (batch, tokens), (channels, heads, states) = u.shape[:2], (example_size(x.shape[2]) for x in (u, dt, B))
    chunks = tokens // CHUNK + 2  # An export would take a single chunk for a fixed size.
    padded = zero_padded(torch.cat((u, dt, B, C), 2), (0, 0, 0, chunks * CHUNK - tokens), 2 * CHUNK)
    # Tokens go last, since runtimes broadcast slowly over short rows.
    chunked = padded.reshape(batch * chunks, CHUNK, channels + heads + 2 * states).transpose(1, 2)
    drive, dt, B, C = chunked.split([channels, heads, states, states], 1)
    dt, B = dt.unsqueeze(2), B.transpose(1, 2)
    drive = drive.reshape(-1, heads, channels // heads, CHUNK) * dt
    dt = dt.clamp(max=_FORGOTTEN)
    through = dt.cumsum(3)
    before, whole = through - dt, through.narrow(3, CHUNK - 1, 1)

    # From the token of a row to that of a column. Of the two directions' exponents, the one that applies is negative.
    kept = torch.minimum(through.transpose(2, 3) - through, before - before.transpose(2, 3)).exp()
    own_twice = 1 + torch.eye(CHUNK, dtype=u.dtype, device=u.device)
    y = drive @ (kept * ((B @ C) * own_twice).unsqueeze(1))

    def in_both_orders(forwards: Tensor, backwards: Tensor, width: int) -> Tensor:
        first, second = (x.reshape(batch, chunks, heads, width) for x in (forwards, backwards))
        return torch.cat((first, second.flip(1))).transpose(1, 2).flatten(0, 1)

    forwards, backwards = ((drive * x.exp()).flatten(1, 2) @ B for x in (through - whole, -before))
    size = channels // heads * states
    incoming = _states_before(in_both_orders(-whole, -whole, 1), in_both_orders(forwards, backwards, size))
    incoming = incoming.reshape(2 * batch, heads, chunks, size).transpose(1, 2)
    for state, exponent in ((incoming[:batch], -through), (incoming[batch:].flip(1), before - whole)):
        y = y + (state.reshape(-1, channels, states) @ C).reshape(y.shape) * exponent.exp()
    return u + y.flatten(1, 2).transpose(1, 2).reshape(batch, chunks * CHUNK, channels).narrow(1, 0, tokens)
