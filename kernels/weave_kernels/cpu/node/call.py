"""What the forward and the backward pass of a node have in common."""

from collections.abc import Sequence
from copy import copy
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
from weave_kernels.interface import Moments, NodeInputs, NodeWeights, checkpoint_floats, kept_widths, measure

CACHED_FLOATS = 4 << 20  # What a last-level cache can be expected to hold.


def _floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x if x.dtype is torch.float32 else x.float() for x in tensors]


def _addresses(block: Tensor, sizes: Sequence[int]) -> list[int]:
    """Of consecutive runs of floats, and of what follows them."""
    return [*accumulate([4 * size for size in sizes], initial=block.data_ptr())]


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
        self.maps, self._kept = _floats((inputs.own, inputs.neighbour)), kept
        per_image, widths = 2 * height * width, [count // 2 for count in kept_widths(channels, scanned)]
        of_part = [pitch, round_up(scans * (rank + 2 * states), LANES), scans * pitch]
        of_batch = [] if kept.numel() else widths[:2]
        if is_backward:
            of_part, of_batch = [*of_part, pitch, scans * pitch, 2 * scans * states], [wide, 2 * pitch]
        busy = ceil_div(torch.get_num_threads(), scans)
        self._images = min(batch, max(busy, CACHED_FLOATS // (per_image * sum(of_part))))
        sizes = [per_image * self._images * count for count in of_part] + [per_image * batch * n for n in of_batch]
        self.workspace = workspace(sum(sizes))
        matrices = list(map(Matrix, _addresses(self.workspace, sizes), of_part + of_batch))
        self.projected, self.gradients = projection.Projected(*matrices[:3]), matrices[3:]
        addresses = (
            _addresses(kept, [per_image * batch * count for count in widths])
            if kept.numel()
            else [x.data for x in matrices[3:]] + [0] * 4
        )
        self.kept = Kept(*map(Matrix, addresses, (2 * pitch, widths[1], pitch, pitch, wide)))
        self._checkpoints: int = addresses[-1]
        self.first = 0  # image
        self._count()

    def _count(self) -> None:
        batch, height, width = self.node[:3]
        self.tokens = 2 * batch * height * width
        self.tiles, self.segments = ceil_div(self.tokens // 2, PIXELS), batch * height * ceil_div(width, PIXELS)
        self.common = flatten((self.node, self.kept))  # The first two arguments of most kernels.

    def parts(self) -> list["Call"]:
        """A few images each, for the stages that need nothing of the others: their workspace then stays in cache."""
        if self._images == self.node.batch:
            return [self]
        return [self._part(first) for first in range(0, self.node.batch, self._images)]

    def _part(self, first: int) -> "Call":
        node, part, tokens = self.node, copy(self), 2 * self.node.height * self.node.width
        part.node, part.first = node._replace(batch=min(self._images, node.batch - first)), first
        part.kept = Kept(*map(part.rows_of, self.kept, (2, 2, 2, 2, 1)))
        part._checkpoints += 4 * checkpoint_floats(first, tokens, node.scans, node.scanned, node.states)
        part._count()
        return part

    def rows_of(self, x: Matrix, per_pixel: int = 2) -> Matrix:
        """This part's rows of a matrix that covers the batch."""
        return Matrix(x.data + 4 * self.first * per_pixel * self.node.height * self.node.width * x.pitch, x.pitch)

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
