"""What the forward and the backward pass of a node have in common."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from weave_kernels.cpu import scan
from weave_kernels.cpu.depthwise import count_segments
from weave_kernels.cpu.launch import ceil_div, flatten, round_up
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.memory import empty, floats
from weave_kernels.cpu.node import projection
from weave_kernels.cpu.node.description import PIXELS, Node
from weave_kernels.cpu.node.layout import Layout
from weave_kernels.cpu.node.moments import settle
from weave_kernels.cpu.simd import LANES
from weave_kernels.cpu.tiles import Strided
from weave_kernels.interface import Moments, NodeInputs, NodeWeights, checkpoint_floats


class Images(NamedTuple):
    """A batch or a part of it."""

    first: int
    size: int
    tiles: int
    segments: int
    common: list[float]  # The first two arguments of most kernels: a `Node` and its `Kept`.


class Call:
    def __init__(self, inputs: NodeInputs, moments: Moments, kept: Tensor, is_backward: bool = False) -> None:
        batch, channels, height, width = inputs.own.shape
        _, _, neighbour_height, neighbour_width = inputs.neighbour.shape
        weights = NodeWeights(*floats(inputs.weights))
        scans, scanned, states = weights.A_log.shape
        pitch, self._workers = round_up(scanned, LANES), torch.get_num_threads()
        measures = inputs.running is None and not is_backward
        tallies = Matrix(empty(3 * self._workers, 3 * pitch).zero_(), 3 * pitch) if measures else Matrix(0, 0)
        self.node = node = Node(
            batch, height, width, neighbour_height, neighbour_width, channels, scanned, scans, states,
            weights.dt_proj.shape[2], pitch, weights.input_weights.numel() > 0, inputs.pools,
            weights, Moments(*floats(moments)), inputs.epsilons, tallies,
        )  # fmt: skip
        self.maps, self._words = floats((inputs.own, inputs.neighbour)), flatten(node[1:])
        self.layout, self.tokens_per_image = Layout(node, kept, is_backward), 2 * height * width
        self.batch, step = self._images(0, batch), self.layout.images
        self.parts = [self.batch] if step == batch else [self._images(first, step) for first in range(0, batch, step)]
        # The scan takes the padding for channels too, which stay zero.
        A, skip, bias = weights.A_log.exp().neg_(), weights.skip, weights.dt_bias
        if padding := pitch - scanned:
            A, skip, bias = F.pad(A, (0, 0, 0, padding)), F.pad(skip, (0, padding)), F.pad(bias, (0, padding))
        self.scan_weights = (A, skip, bias)

    def _images(self, first: int, most: int) -> Images:
        (batch, height, width), kept = self.node[:3], self.layout.kept
        size = min(most, batch - first)
        rows = tuple(self.rows_from(first, x, 1 if x is kept.mixed else 2) for x in kept) if first else kept
        tiles, segments = ceil_div(size * height * width, PIXELS), count_segments(size, height, 2 * width)
        return Images(first, size, tiles, segments, [size, *self._words, *flatten(rows)])

    def rows_from(self, image: int, x: Matrix, per_pixel: int = 2) -> Matrix:
        """Of a matrix that covers the batch."""
        return Matrix(x.data + 4 * image * per_pixel * self.node.height * self.node.width * x.pitch, x.pitch)

    def settle(self, first_set: int, last_set: int) -> None:
        """Turns tallies into moments."""
        settle(1, self.node.batch, self._words, self._workers, first_set, last_set)

    def project(self, part: Images) -> tuple[int, scan.Scan]:
        """Makes the scan's inputs. Gives the first two arguments of its kernels."""
        node, layout, (u, per_token, delta, _) = self.node, self.layout, self.layout.projected
        projection.project(part.segments, part.common, layout.projected)
        B, C = (self.sequences(per_token, node.rank + 2 * node.states, node.rank + n) for n in (0, node.states))
        skipped = checkpoint_floats(part.first, self.tokens_per_image, node.scans, node.scanned, node.states)
        return part.size * node.scans * layout.scan_parts, scan.Scan(
            self.sequences(u, 0), self.sequences(delta, node.pitch), B, C, *self.scan_weights,
            True, node.scans, node.height, 2 * node.width, node.scans, node.pitch, node.states, layout.scan_width,
            layout.checkpoints + 4 * skipped, layout.checkpoints != 0,
        )  # fmt: skip

    def sequences(self, x: Matrix, per_scan: int, column: int = 0) -> Strided:
        return Strided(x.data + 4 * column, self.tokens_per_image * x.pitch, x.pitch, per_scan, 1)
