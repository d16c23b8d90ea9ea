"""What the forward and the backward pass of a node have in common."""

from functools import cache
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from weave_kernels.interface import WIDEST_VECTOR, Epsilons, NodeInputs, NodeSizes, ScanInputs, plane_shapes
from weave_kernels.triton.node.projection import project
from weave_kernels.triton.node.tiles import Shape


@cache
def _shape(sizes: NodeSizes, tf32: bool, epsilons: Epsilons) -> Shape:
    channels, scans, scanned, states, rank, _ = sizes
    wide, narrow = (max(16, triton.next_power_of_2(count)) for count in (channels, scanned))
    counts = (32 if wide <= 64 else 16, channels, wide, scanned, narrow, scans, states, rank)
    return Shape(*map(tl.constexpr, (*counts, "tf32" if tf32 else "tf32x3", *epsilons)))


class Call:
    def __init__(self, inputs: NodeInputs, measured: Tensor, kept: Tensor) -> None:
        self.inputs, weights, sizes, moments = inputs, inputs.weights, inputs.sizes, inputs.moments_in_use(measured)
        batch, _, height, width = inputs.own.shape
        self.scans, self.scanned, self.states = sizes.scans, sizes.scanned, sizes.states
        # The products stand for convolutions, so they follow PyTorch's precision for those.
        tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        self.shape = _shape(sizes, tf32, inputs.epsilons)
        self.pixels, self.tokens = batch * height * width, 2 * batch * height * width
        self.pixel_tiles, self.token_tiles = self.tiles(self.pixels), self.tiles(self.tokens)
        self.sizes, self.woven = (batch, height, width), (batch, height, 2 * width)
        self.in_bn = (weights.in_bn_gain, weights.in_bn_shift, moments.in_mean, moments.in_variance)
        self.out_bn = (weights.out_bn_gain, weights.out_bn_shift, moments.out_mean, moments.out_variance)
        input_weights = weights.input_weights if sizes.weighted else None
        self.entry_inputs = (inputs.own, inputs.neighbour, input_weights, weights.norm_gain, weights.norm_shift)
        self.entry_sizes = (*self.sizes, *inputs.neighbour.shape[2:], inputs.pools, self.shape)
        self.conv_inputs = (self.in_bn, weights.conv, weights.conv_bias)
        self.gate_weights = (self.in_bn, weights.out_norm_gain, weights.out_norm_shift)
        self.kept = kept
        shapes = plane_shapes(sizes, self.pixels)
        if kept.numel():  # Each plane starts where a padded one would, so that its alignment is the same at every size.
            self.planes, start = {}, 0
            for name, padded in plane_shapes(sizes, self.pixels, WIDEST_VECTOR).items():
                self.planes[name] = kept[start : start + prod(shapes[name])].view(shapes[name])
                start += prod(padded)
        else:
            self.planes = {name: self.empty(*shapes[name]) for name in ("entered", "passed")}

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
            self.planes["entered"], *self.conv_inputs, weights.token_proj, weights.dt_proj, weights.A_log,
            u, delta, A, B, C, *self.woven, self.shape,
        )  # fmt: skip
        return ScanInputs(u.expand_as(delta), delta, A, B, C, weights.skip, weights.dt_bias, True, scans)
