"""What the forward and the backward pass of a node have in common."""

from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from weave_kernels.interface import Epsilons, Moments, NodeInputs, ScanInputs, kept_widths
from weave_kernels.triton.node.projection import project
from weave_kernels.triton.node.tiles import Shape


@cache
def _shape(channels: int, scans: int, scanned: int, states: int, rank: int, tf32: bool, epsilons: Epsilons) -> Shape:
    wide, narrow = (max(16, triton.next_power_of_2(count)) for count in (channels, scanned))
    sizes = (32 if wide <= 64 else 16, channels, wide, scanned, narrow, scans, states, rank)
    return Shape(*map(tl.constexpr, (*sizes, "tf32" if tf32 else "tf32x3", *epsilons)))


class Call:
    def __init__(self, inputs: NodeInputs, moments: Moments, kept: Tensor) -> None:
        self.inputs, weights = inputs, inputs.weights
        batch, channels, height, width = inputs.own.shape
        self.scans, self.scanned, self.states = weights.A_log.shape
        # The products stand for convolutions, so they follow PyTorch's precision for those.
        tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        self.shape = _shape(channels, *weights.A_log.shape, weights.dt_proj.shape[2], tf32, inputs.epsilons)
        self.pixels, self.tokens = batch * height * width, 2 * batch * height * width
        self.pixel_tiles, self.token_tiles = self.tiles(self.pixels), self.tiles(self.tokens)
        self.sizes, self.woven = (batch, height, width), (batch, height, 2 * width)
        self.in_bn = (weights.in_bn_gain, weights.in_bn_shift, moments.in_mean, moments.in_variance)
        self.out_bn = (weights.out_bn_gain, weights.out_bn_shift, moments.out_mean, moments.out_variance)
        input_weights = weights.input_weights if weights.input_weights.numel() else None
        self.entry_inputs = (inputs.own, inputs.neighbour, input_weights, weights.norm_gain, weights.norm_shift)
        self.entry_sizes = (*self.sizes, *inputs.neighbour.shape[2:], inputs.pools, self.shape)
        self.conv_inputs = (self.in_bn, weights.conv, weights.conv_bias)
        self.gate_weights = (self.in_bn, weights.out_norm_gain, weights.out_norm_shift)
        self.kept = kept
        columns = (2 * self.scanned, channels - self.scanned, self.scanned, self.scanned)
        planes = [*((self.tokens, count) for count in columns), (self.pixels, channels)]
        if kept.numel():
            starts = accumulate(kept_widths(channels, self.scanned), initial=0)
            self.planes = [
                kept[self.pixels * start :][: a * b].view(a, b) for (a, b), start in zip(planes, starts, strict=False)
            ]
        else:
            self.planes = [self.empty(*plane) for plane in planes[:2]]

    def tiles(self, rows: int) -> int:
        return -(-rows // self.shape.rows.value)

    def empty(self, *shape: int) -> Tensor:
        return self.kept.new_empty(shape)

    def scan_inputs(self) -> ScanInputs:
        weights, scans = self.inputs.weights, self.scans
        u, delta, B, C = (
            self.empty(*self.woven, *size)
            for size in ((1, self.scanned), (scans, self.scanned), *[(scans, self.states)] * 2)
        )
        A = self.empty(*weights.A_log.shape)
        project[(self.token_tiles,)](
            self.planes[0], *self.conv_inputs, weights.token_proj, weights.dt_proj, weights.A_log, u, delta, A, B, C,
            *self.woven, self.shape,
        )  # fmt: skip
        return ScanInputs(u.expand_as(delta), delta, A, B, C, weights.skip, weights.dt_bias, True, scans)
