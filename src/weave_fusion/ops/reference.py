"""The selective scan in plain PyTorch: the definition that every kernel is tested against.

    u, delta      [batch, height, width, groups, channels]
    B, C          [batch, height, width, groups, states]
    A             [groups, channels, states]
    skip, bias    [groups, channels]

The map is one sequence. With 1 direction every group reads it row by row. With 2 or 4 there is one group for each:
rows, then their reverse; or rows, columns, then the reverse of each.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from weave_kernels.interface import ScanInputs

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def state_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def advance(state: Tensor, A: Tensor, dt: Tensor, u: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """One token: the new `[batch, groups, channels, states]` state, and the output."""
    state = torch.exp(dt.unsqueeze(3) * A) * state + (dt * u).unsqueeze(3) * B.unsqueeze(2)
    return state, (state * C.unsqueeze(2)).sum(3)


def token_by_token(state: Tensor, A: Tensor, dt: Tensor, u: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """`advance` along the tokens of `[batch, tokens, groups, ...]` sequences: the last state, and every output."""
    outputs = []
    for token in zip(*(x.unbind(1) for x in (dt, u, B, C)), strict=True):
        state, y = advance(state, A, *token)
        outputs.append(y)
    return state, torch.stack(outputs, 1)


def read_in_order(x: Tensor, direction: int, directions: int) -> Tensor:
    """`[batch, height, width, ...]` to `[batch, tokens, ...]`. Reading a `[width, height]` view of that undoes it."""
    tokens = (x.transpose(1, 2) if directions == 4 and direction % 2 else x).flatten(1, 2)
    return tokens.flip(1) if 2 * direction >= directions else tokens


def to_sequences(x: Tensor, directions: int) -> Tensor:
    """`[batch, height, width, groups, ...]` to `[batch, tokens, groups, ...]`, each group in its order of reading."""
    if directions == 1:
        return x.flatten(1, 2)
    return torch.cat([read_in_order(group, k, directions) for k, group in enumerate(x.split(1, 3))], 2)


def tokens_last(x: Tensor, directions: int) -> Tensor:
    """`to_sequences`, as a `[batch, groups, size, tokens]` copy."""
    return to_sequences(x, directions).permute(0, 2, 3, 1).contiguous()


def in_mambas_layout(inputs: ScanInputs) -> list[Tensor]:
    """u, delta, A, B, C, D and delta_bias, with a reordered copy for each direction."""
    u, delta, B, C = (tokens_last(x, inputs.directions) for x in (inputs.u, inputs.delta, inputs.B, inputs.C))
    A, skip, bias = (x.flatten(0, 1).float().contiguous() for x in (inputs.A, inputs.skip, inputs.bias))
    return [u.flatten(1, 2), delta.flatten(1, 2), A, B, C, skip, bias]


def to_maps(x: Tensor, directions: int, height: int, width: int) -> Tensor:
    """The inverse of `to_sequences`."""
    batch, _, groups, size = x.shape
    return to_sequences(x.reshape(batch, width, height, groups, size), directions).reshape(
        batch, height, width, groups, size
    )


def scan(
    inputs: ScanInputs, recurrence: Recurrence = token_by_token, softplus: Callable[[Tensor], Tensor] = F.softplus
) -> tuple[Tensor, Tensor]:
    """The output, shaped like u, and the last state, both in float32 or wider."""
    wide = state_dtype(inputs.u)
    u, delta, A, B, C, skip, bias = (x if x.dtype == wide else x.to(wide) for x in inputs.tensors)
    dt = softplus(delta + bias) if inputs.softplus else delta + bias
    sequences = (to_sequences(x, inputs.directions) for x in (dt, u, B, C))
    last, y = recurrence(A.new_zeros(u.shape[0], *A.shape), A, *sequences)
    return to_maps(y, inputs.directions, u.shape[1], u.shape[2]) + skip * u, last
