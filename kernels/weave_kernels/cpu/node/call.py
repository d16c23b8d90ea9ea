"""What the forward and the backward pass of a node have in common."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from weave_kernels.cpu import scan
from weave_kernels.cpu.launch import ceil_div, flatten, round_up
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.memory import workspace
from weave_kernels.cpu.node import projection
from weave_kernels.cpu.node.description import PIXELS, Kept, Node
from weave_kernels.cpu.simd import LANES
from weave_kernels.cpu.tiles import Strided
from weave_kernels.interface import Moments, NodeInputs, NodeWeights, kept_widths, measure


def _floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x if x.dtype is torch.float32 else x.float() for x in tensors]


class Call:
    def __init__(self, inputs: NodeInputs, moments: Moments, kept: Tensor, is_backward: bool = False) -> None:
        batch, channels, height, width = inputs.own.shape
        _, _, neighbour_height, neighbour_width = inputs.neighbour.shape
        weights = NodeWeights(*_floats(inputs.weights))
        scans, scanned, states = weights.A_log.shape
        rank, pitch, wide = weights.dt_proj.shape[2], round_up(scanned, LANES), round_up(channels, LANES)
        self.node = Node(
            batch, height, width, neighbour_height, neighbour_width, channels, scanned, scans, states, rank, pitch,
            weights.input_weights.numel() > 0, inputs.pools, weights, Moments(*_floats(moments)), inputs.epsilons,
        )  # fmt: skip
        self.maps, self.tokens = _floats((inputs.own, inputs.neighbour)), 2 * batch * height * width
        self.tiles, self.segments = ceil_div(self.tokens // 2, PIXELS), batch * height * ceil_div(width, PIXELS)
        widths = [count // 2 for count in kept_widths(channels, scanned)]
        pitches = [pitch, round_up(scans * (rank + 2 * states), LANES), scans * pitch]
        if is_backward:
            pitches += [wide, 2 * pitch, pitch, scans * pitch, 2 * scans * states]
        elif not kept.numel():
            pitches += widths[:2]
        self.workspace, self._kept = workspace(self.tokens * sum(pitches)), kept
        matrices = list(map(Matrix, self._addresses(self.workspace, pitches), pitches))
        self.projected, self.gradients = projection.Projected(*matrices[:3]), matrices[3:]
        self._checkpoints = kept.data_ptr() + 4 * self.tokens * sum(widths)
        addresses = self._addresses(kept, widths) if kept.numel() else [x.data for x in matrices[3:]] + [0] * 3
        self.kept = Kept(*map(Matrix, addresses, (2 * pitch, widths[1], pitch, pitch, wide)))
        self.common = flatten((self.node, self.kept))  # The first two arguments of most kernels.

    def _addresses(self, block: Tensor, per_token: Sequence[int]) -> list[int]:
        return [*accumulate([4 * self.tokens * count for count in per_token], initial=block.data_ptr())][:-1]

    def as_tensor(self, x: Matrix, block: Tensor) -> Tensor:
        """A matrix that lies in `block`."""
        return block[(x.data - block.data_ptr()) // 4 :][: self.tokens * x.pitch].view(self.tokens, -1)

    def measure(self, x: Matrix, mean: Tensor, variance: Tensor) -> None:
        """The moments of one of the kept matrices, without its padding."""
        for target, found in zip((mean, variance), measure(self.as_tensor(x, self._kept)), strict=True):
            target.view(-1, self.node.scanned).copy_(found.view(-1, self.node.pitch)[:, : self.node.scanned])

    def project(self) -> tuple[scan.Scan, int]:
        """The scan's inputs, and its number of items. It takes the padding for channels too, which stay zero."""
        node, weights, (u, per_token, delta) = self.node, self.node.weights, self.projected
        projection.project(self.segments, self.common, self.projected)
        A, skip, bias = weights.A_log.exp().neg_(), weights.skip, weights.dt_bias
        if padding := node.pitch - node.scanned:
            A, skip, bias = F.pad(A, (0, 0, 0, padding)), F.pad(skip, (0, padding)), F.pad(bias, (0, padding))
        B, C = (
            self.sequences(Matrix(per_token.data + 4 * first, per_token.pitch), node.rank + 2 * node.states)
            for first in (node.rank, node.rank + node.states)
        )
        part, parts = scan.split_channels(node.batch * node.scans, node.pitch)
        described = scan.Scan(
            self.sequences(u, 0), self.sequences(delta, node.pitch), B, C, A, skip, bias,
            True, node.scans, node.height, 2 * node.width, node.scans, node.pitch, node.states, part,
            self._checkpoints, self._kept.numel() > 0,
        )  # fmt: skip
        return described, node.batch * node.scans * parts

    def sequences(self, x: Matrix, per_scan: int) -> Strided:
        return Strided(x.data, 2 * self.node.height * self.node.width * x.pitch, x.pitch, per_scan, 1)
