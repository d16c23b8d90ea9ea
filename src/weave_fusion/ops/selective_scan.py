"""The scan behind the interface of mamba-ssm's `selective_scan_fn`."""

from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from weave_fusion.ops.checks import is_autocasting, require_same
from weave_fusion.ops.scan import MAX_STATES, scan
from weave_kernels.interface import ScanInputs

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@overload
def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, z: Tensor | None = None,
    delta_bias: Tensor | None = None, delta_softplus: bool = False, return_last_state: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, z: Tensor | None = None,
    delta_bias: Tensor | None = None, delta_softplus: bool = False, *, return_last_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba's scan: h_t = exp(dt_t A) h_(t-1) + dt_t B_t u_t from h = 0, and y_t = (C_t . h_t + D u_t) SiLU(z_t).

    Args:
        u, delta, z: `[batch, channels, length]`. dt is `delta + delta_bias`, through softplus if `delta_softplus`.
        A: `[channels, states]`, real, with at most 256 states.
        B, C: `[batch, states, length]`, `[batch, groups, states, length]`, or `[channels, states]` for all tokens.
        D, delta_bias: `[channels]`.

    Returns:
        y, like u. With `return_last_state`, also the last h: `[batch, channels, states]` in float32 or wider.

    >>> ones = torch.ones(1, 1, 4)
    >>> selective_scan(ones, ones, A=torch.tensor([[0.5]]).log(), B=ones, C=ones)
    tensor([[[1.0000, 1.5000, 1.7500, 1.8750]]])
    """
    given = {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": delta_bias}
    _validate({name: x for name, x in given.items() if x is not None})
    skip, bias = (A.new_zeros(A.shape[0]) if x is None else x for x in (D, delta_bias))
    run = _scan_state_by_state if B.ndim == 2 or C.ndim == 2 else _scan_groups
    y, last = run(u, delta, A, B, C, skip, bias, delta_softplus)
    y = (y if z is None else y * F.silu(z.to(y.dtype))).to(u.dtype)
    return (y, last) if return_last_state else y


def _validate(tensors: dict[str, Tensor]) -> None:
    u, A = tensors["u"], tensors["A"]
    if u.ndim != 3:
        raise ValueError(f"u must have shape [batch, channels, length], not {list(u.shape)}")
    batch, channels, length = u.shape
    if A.ndim != 2 or A.shape[0] != channels or not 1 <= A.shape[1] <= MAX_STATES:
        raise ValueError(f"A must have shape [{channels}, 1 to {MAX_STATES} states], not {list(A.shape)}")
    states = A.shape[1]
    for name, x in tensors.items():
        expected: tuple[int, ...] = (channels,) if name in ("D", "delta_bias") else (batch, channels, length)
        if name in ("A", "B", "C") and x.ndim == 2:
            expected = (channels, states)
        elif name in ("B", "C"):
            expected = (batch, x.shape[1], states, length) if x.ndim == 4 else (batch, states, length)
        if x.shape != expected:
            raise ValueError(
                f"with u of shape {list(u.shape)} and A of shape {list(A.shape)}, "
                f"{name} must have shape {list(expected)}, not {list(x.shape)}"
            )
        if x.ndim == 4 and (x.shape[1] == 0 or channels % x.shape[1]):
            raise ValueError(f"the {x.shape[1]} groups of {name} do not divide the {channels} channels of u")
        if x.dtype not in _DTYPES:
            raise ValueError(f"{name} must be float32, float16, bfloat16 or float64, not {x.dtype}")
        is_float32_weight = x.ndim < 3 and x.dtype == torch.float32
        if x.dtype != u.dtype and not is_float32_weight and not is_autocasting(u):
            require_same("dtype", u=u, **{name: x})
    require_same("device", **tensors)


def _scan_groups(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, skip: Tensor, bias: Tensor, softplus: bool
) -> tuple[Tensor, Tensor]:
    """Hands the operator views of Mamba's tensors: maps of one row, read in one direction."""
    B, C = (x if x.ndim == 4 else x.unsqueeze(1) for x in (B, C))
    groups = B.shape[1]
    if C.shape[1] != groups:  # Their least common multiple; `math.lcm` would break a compiled graph.
        groups = next(n for n in range(groups, u.shape[1] + 1, groups) if n % C.shape[1] == 0)
        B, C = (x.repeat_interleave(groups // x.shape[1], 1) for x in (B, C))
    batch, channels, length = u.shape
    grouped = (groups, channels // groups)
    u, delta, B, C = (
        x.permute(0, 3, 1, 2).unsqueeze(1)
        for x in (u.view(batch, *grouped, length), delta.view(batch, *grouped, length), B, C)
    )
    A, skip, bias = A.view(*grouped, A.shape[1]), skip.view(grouped), bias.view(grouped)
    y, last = scan(ScanInputs(u, delta, A, B, C, skip, bias, softplus, 1))
    return y.permute(0, 3, 4, 1, 2).reshape(batch, channels, length), last.flatten(1, 2)


def _scan_state_by_state(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, skip: Tensor, bias: Tensor, softplus: bool
) -> tuple[Tensor, Tensor]:
    """A B or C that is the same for all tokens is a gain on each state's output, so states are scanned one by one."""

    def one_state(rate: Tensor, into: Tensor, out_of: Tensor) -> tuple[Tensor, Tensor]:
        ones = u.new_ones(u.shape[0], 1, u.shape[2])
        B_tokens, C_tokens = (ones if x.ndim == 2 else x for x in (into, out_of))
        B_gain, C_gain = (x if x.ndim == 2 else 1.0 for x in (into, out_of))
        y, last = _scan_groups(u, delta, rate, B_tokens, C_tokens, torch.zeros_like(skip), bias, softplus)
        return y * B_gain * C_gain, last * B_gain

    y, lasts = skip.unsqueeze(1) * u.to(torch.promote_types(u.dtype, torch.float32)), []
    for state in zip(*(x.split(1, 1 if x.ndim == 2 else -2) for x in (A, B, C)), strict=True):
        # Recomputed, since keeping each state's output would take tokens x channels x states.
        output, last = checkpoint(one_state, *state, use_reentrant=False)
        y = y + output
        lasts.append(last)
    return y, torch.cat(lasts, 2)
