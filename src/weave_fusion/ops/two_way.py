"""Mamba-2's scan, forwards and backwards."""

from torch import Tensor

from weave_fusion.ops.reference import state_dtype
from weave_fusion.ops.scan import ScanInputs, scan


def two_way_scan(u: Tensor, delta: Tensor, bias: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """u is `[batch, tokens, channels]`, delta `[batch, tokens, heads]`, and B and C `[batch, tokens, states]`."""
    channels, width = u.shape[2], u.shape[2] // delta.shape[2]
    delta, bias = (x.unsqueeze(-1).expand(*x.shape, width).flatten(-2) for x in (delta, bias))
    u, delta, B, C = (x[:, None, :, None].expand(-1, -1, -1, 2, -1) for x in (u, delta, B, C))
    A = u.new_full((2, channels, B.shape[4]), -1.0, dtype=state_dtype(u))
    y, _ = scan(ScanInputs(u, delta, A, B, C, A.new_full((2, channels), 0.5), bias.expand(2, -1), True, 2))
    return y.flatten(1, 2).sum(2)
