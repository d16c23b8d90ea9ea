"""Mamba-2's scan, read forwards and backwards. The channels of a head share one decay.

    u       [batch, tokens, heads * width]
    dt      [batch, tokens, heads]
    B, C    [batch, tokens, states]

In each direction, h = exp(-dt) h + dt u B at every token, and the output is h C. The result is u plus both outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from weave_fusion.ops import backends, portable
from weave_fusion.ops.reference import state_dtype
from weave_fusion.ops.scan import ScanInputs, scan
from weave_fusion.ops.tracing import example_size

CHUNK = 32
_FORGOTTEN = 40.0  # A longer step leaves no less of the state, but would cost the sums of steps their digits.


def two_way_scan(u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """In float32 or wider."""
    if backends.why_no_operators() or backends.backend_for(u) == "portable":
        with torch.autocast(u.device.type, enabled=False):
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


def by_matrices(u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """With no loop: inside a chunk, tokens attend to each other; between chunks, only a state passes."""
    (batch, tokens), (channels, heads, states) = u.shape[:2], (example_size(x.shape[2]) for x in (u, dt, B))
    chunks = tokens // CHUNK + 2  # An export would take a single chunk for a fixed size.

    def chunked(x: Tensor, size: int) -> Tensor:
        return F.pad(x, (0, 0, 0, chunks * CHUNK - tokens)).reshape(batch * chunks, CHUNK, size)

    # Tokens go last, since runtimes broadcast slowly over short rows.
    dt = chunked(dt, heads).transpose(1, 2).unsqueeze(2)
    drive = chunked(u, channels).transpose(1, 2).reshape(-1, heads, channels // heads, CHUNK) * dt
    B, C = chunked(B, states), chunked(C, states).transpose(1, 2)
    dt = dt.clamp(max=_FORGOTTEN)
    through = dt.cumsum(3)
    before, whole = through - dt, through.narrow(3, CHUNK - 1, 1)

    # From the token of a row to that of a column. Of the two directions' exponents, the one that applies is negative.
    kept = torch.minimum(through.transpose(2, 3) - through, before - before.transpose(2, 3)).exp()
    own_twice = 1 + torch.eye(CHUNK, dtype=u.dtype, device=u.device)
    y = drive @ (kept * ((B @ C) * own_twice).unsqueeze(1))

    def across_chunks(x: Tensor) -> Tensor:
        return x.reshape(batch, chunks, channels * states)

    forwards, backwards = (across_chunks((drive * x.exp()).flatten(1, 2) @ B) for x in (through - whole, -before))
    log_decay = across_chunks((-whole).expand(-1, -1, channels // heads, states))
    added, log_decay = torch.cat((forwards, backwards.flip(1))), torch.cat((log_decay, log_decay.flip(1)))
    incoming = portable.states_before(torch.zeros_like(added.narrow(1, 0, 1)), log_decay, added)
    for state, exponent in ((incoming[:batch], -through), (incoming[batch:].flip(1), before - whole)):
        y = y + (state.reshape(-1, channels, states) @ C).reshape(y.shape) * exponent.exp()
    return u + y.flatten(1, 2).transpose(1, 2).reshape(batch, -1, channels).narrow(1, 0, tokens)
