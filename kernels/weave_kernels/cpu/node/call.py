"""What the forward and the backward pass of a node have in common."""

from typing import NamedTuple

import torch
from torch import Tensor

from weave_kernels.cpu import scan
from weave_kernels.cpu.arguments import packed
from weave_kernels.cpu.depthwise import count_segments
from weave_kernels.cpu.launch import ceil_div, round_up
from weave_kernels.cpu.levels import Levels
from weave_kernels.cpu.maps import Map
from weave_kernels.cpu.matrices import NOWHERE, Matrix, below
from weave_kernels.cpu.moments import blank_tallies
from weave_kernels.cpu.node import projection
from weave_kernels.cpu.node.description import PIXELS, Kept, Node
from weave_kernels.cpu.node.layout import plan
from weave_kernels.cpu.simd import LANES
from weave_kernels.cpu.tiles import Strided
from weave_kernels.interface import NodeInputs


class Images(NamedTuple):
    """A batch or a part of it, as the kernels see it."""

    first: int
    size: int
    tiles: int
    segments: int
    node: Node
    kept: Kept


class Call:
    def __init__(self, inputs: NodeInputs, moments: Tensor, kept: Tensor, is_backward: bool = False) -> None:
        (batch, _, height, width), sizes = inputs.own.shape, inputs.sizes
        weights, pitch = inputs.weights, round_up(sizes.scanned, LANES)
        self.workers, self.tokens_per_image = torch.get_num_threads(), 2 * height * width
        tallies = inputs.measures and not is_backward
        self.node = Node(
            batch=batch, height=height, width=width, channels=sizes.channels, scanned=sizes.scanned, scans=sizes.scans,
            states=sizes.states, rank=sizes.rank, pitch=pitch,
            levels=Levels.of(inputs),
            weights=packed(weights), moments=inputs.moments_in_use(moments), epsilons=inputs.epsilons,
            tallies=blank_tallies(self.workers, 3 * pitch) if tallies else NOWHERE,
        )  # fmt: skip
        self.own, self.neighbour = Map.of(inputs.own), Map.of(inputs.neighbour)
        self.layout = plan(sizes, batch, height * width, kept, is_backward)
        self.batch, step = self._images(0, batch), self.layout.images
        self.parts = [self.batch] if step == batch else [self._images(first, step) for first in range(0, batch, step)]
        self.scan_weights = (weights.A_log, weights.skip, weights.dt_bias)

    def _images(self, first: int, most: int) -> Images:
        node, kept = self.node, self.layout.kept
        size, pixels = min(most, node.batch - first), node.height * node.width
        if first:
            kept = Kept(*(self.rows_from(first, x, 1 if x is kept.mixed else 2) for x in kept))
        tiles, segments = ceil_div(size * pixels, PIXELS), count_segments(size, node.height, 2 * node.width)
        return Images(
            first,
            size,
            tiles,
            segments,
            packed(node if size == node.batch else node._replace(batch=size)),
            packed(kept),
        )

    def rows_from(self, image: int, x: Matrix, per_pixel: int = 2) -> Matrix:
        """Of a matrix that covers the batch."""
        return x if x is NOWHERE else below(x, image * per_pixel * self.node.height * self.node.width)

    def project(self, part: Images) -> tuple[int, scan.Scan]:
        """Makes the scan's inputs. Gives the first two arguments of its kernels."""
        node, layout, (u, per_token, delta, _) = self.node, self.layout, self.layout.projected
        projection.project(part.segments, part.node, part.kept, layout.projected)
        B, C = (self.sequences(per_token, node.rank + 2 * node.states, node.rank + n) for n in (0, node.states))
        keeps = layout.checkpoints is not NOWHERE
        return part.size * node.scans * layout.scan_parts, scan.Scan(
            self.sequences(u, 0), self.sequences(delta, node.pitch), B, C, *self.scan_weights, real=node.scanned,
            logarithmic=True, softplus=True, directions=node.scans, height=node.height, width=2 * node.width,
            groups=node.scans, channels=node.pitch, states=node.states, part=layout.scan_width,
            checkpoints=below(layout.checkpoints, part.first).data if keeps else None, has_checkpoints=keeps,
        )  # fmt: skip

    def sequences(self, x: Matrix, per_scan: int, column: int = 0) -> Strided:
        return Strided(x.data + column, self.tokens_per_image * x.pitch, x.pitch, per_scan, 1)
