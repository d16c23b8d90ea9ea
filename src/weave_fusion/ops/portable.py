"""The scan in plain PyTorch with no step per token, for exports and for devices without kernels.

The sequence is cut into chunks that all advance together. A first pass finds what each chunk adds to the state,
`states_before` turns that into the state that each chunk starts from, and a second pass gives the outputs.
Nothing is divided by a decay, so nothing overflows. The second pass finds its decays anew, so that only one step's
are ever held.
"""

from typing import Any

import torch
from torch import Tensor

from weave_fusion.ops import reference
from weave_fusion.ops.tracing import example_size, is_exported, is_fixed, zero_padded
from weave_kernels.interface import ScanInputs

MOST_UPDATES = 1 << 24  # Of one state of one channel, in a segment. Its backward pass holds about 32 bytes for each.
_RUN = 8
_LEVELS_FOR_ANY_SIZE = 3


def softplus(x: Tensor) -> Tensor:
    """onnxruntime's own is five times slower, and log(1 + e) alone would lose the digits of tiny steps."""
    positive = x.relu()
    e = (x - positive - positive).exp()
    rounded = e + 1
    return positive + (rounded.log() + (e - (rounded - 1)))


def add_product(total: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """One pass in PyTorch, but an exporter would write `addcmul` as three."""
    return total + x * y if is_exported() else total.addcmul(x, y)


def fold(x: Tensor, size: int) -> Tensor:
    """`[batch, rows, width]` to `[batch, runs, size * width]`. An export would take a single run for a fixed size."""
    batch, rows, width = x.shape
    runs = rows // size + 2
    return zero_padded(x, (0, 0, 0, runs * size - rows), 2 * size).reshape(batch, runs, size * width)


def _transpose(x: Tensor) -> Tensor:
    """`[batch, rows, columns]` to `[batch, columns, 1, rows]`: the one permutation that OpenVINO is fast at."""
    return x.unsqueeze(1).permute(0, 3, 1, 2)


def _states_at_once(start: Tensor, log_decay: Tensor, added: Tensor) -> Tensor:
    """`states_before` for a few rows. It is quadratic, but has no limit, so that an export is right at any size."""
    rows = added.shape[1]
    log_decay, added = (torch.cat((first, x), 1) for first, x in ((torch.zeros_like(start), log_decay), (start, added)))
    row = torch.arange(rows + 1, device=added.device)
    distance = (row.unsqueeze(1) - row).unsqueeze(2)
    kept = torch.where(distance > 0, log_decay.unsqueeze(2), 0.0).cumsum(1).exp()
    return torch.where(distance >= 0, kept * added.unsqueeze(1), 0.0).sum(2).narrow(1, 0, rows)


def states_before(start: Tensor, log_decay: Tensor, added: Tensor, level: int = 0) -> Tensor:
    """h before each row of h = exp(log_decay) h + added. `start` is `[batch, 1, width]`, the others have more rows."""
    rows, width = added.shape[1], example_size(added.shape[2])
    if rows <= 2 * _RUN if is_fixed(rows) else level == _LEVELS_FOR_ANY_SIZE:
        return _states_at_once(start, log_decay, added)
    folded = fold(log_decay, _RUN)
    logs, decays, terms = (x.split(width, 2) for x in (folded, folded.exp(), fold(added, _RUN)))
    total = terms[0]
    for decay, term in zip(decays[1:], terms[1:], strict=True):
        total = add_product(term, decay, total)
    states = [states_before(start, sum(logs[1:], logs[0]), total, level + 1)]
    for decay, term in zip(decays[:-1], terms[:-1], strict=True):
        states.append(add_product(term, decay, states[-1]))
    return torch.cat(states, 2).reshape(added.shape[0], folded.shape[1] * _RUN, width).narrow(1, 0, rows)


def to_steps(x: Tensor) -> Tensor:
    """`[batch, tokens, groups, size]` to `[batch, steps, groups, size, chunks]`, padded with zeros.

    The chunks go last, since runtimes broadcast slowly over short rows. The number of steps is odd, since rows that
    are a power of two apart share their places in a cache.
    """
    steps = min(max(round(example_size(x.shape[1], unknown=500) ** (1 / 3)), 5), 31) | 1
    return _transpose(fold(x.flatten(2), steps)).reshape(x.shape[0], steps, *map(example_size, x.shape[2:]), -1)


def from_steps(x: Tensor, tokens: int) -> Tensor:
    batch, _, groups, size, _ = x.shape
    return _transpose(x.flatten(1, 3)).reshape(batch, -1, groups, size).narrow(1, 0, tokens)


def in_steps(state: Tensor, A: Tensor, dt: Tensor, u: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """What `reference.token_by_token` gives, in the layout of `to_steps`."""

    def each_step(x: Tensor, axis: int) -> tuple[Tensor, ...]:
        return x.flatten(1, 2).unsqueeze(axis).split(example_size(x.shape[2]), 1)

    def as_rows(x: Tensor) -> Tensor:
        return _transpose(x.flatten(1, 3)).flatten(2)

    A = A.unsqueeze(3)
    steps = list(zip(each_step(dt, 3), each_step(dt * u, 3), each_step(B, 2), each_step(C, 2), strict=True))
    remaining, drive, into, _ = steps[-1]
    added = drive * into
    for time, drive, into, _ in reversed(steps[:-1]):
        added = add_product(added, (remaining * A).exp() * drive, into)
        remaining = remaining + time
    starts = states_before(state.flatten(1).unsqueeze(1), as_rows(remaining * A), as_rows(added))
    h, outputs = _transpose(starts).reshape(added.shape), []
    for time, drive, into, out_of in steps:
        h = add_product((time * A).exp() * h, drive, into)
        outputs.append((h * out_of).sum(3))
    return h[..., -1], torch.cat(outputs, 1).reshape(u.shape)


def in_chunks(state: Tensor, A: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    last, y = in_steps(state, A, *map(to_steps, sequences))
    return last, from_steps(y, sequences[0].shape[1])


class _Recomputed(torch.autograd.Function):
    """`in_chunks`, keeping only its inputs. `torch.utils.checkpoint` does not work under `torch.func`."""

    forward = staticmethod(in_chunks)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return torch.func.vjp(in_chunks, *ctx.saved_tensors)[1](gradients)


def _in_segments(state: Tensor, A: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    outputs, tokens = [], max(MOST_UPDATES // state.numel(), 64)
    for segment in zip(*(x.split(tokens, 1) for x in sequences), strict=True):
        state, y = _Recomputed.apply(state, A, *segment)
        outputs.append(y)
    return state, outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Standard operators only, which every tracer and every kind of derivative can follow."""
    return reference.scan(inputs, in_chunks, softplus)


def scan_in_bounded_memory(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    return reference.scan(inputs, _in_segments)
