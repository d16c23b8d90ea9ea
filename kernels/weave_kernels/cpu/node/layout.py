"""Where a node's intermediate matrices lie."""

from typing import NamedTuple

import torch
from torch import Tensor

from weave_kernels.cpu.launch import ceil_div, round_up
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.memory import addresses, workspace
from weave_kernels.cpu.node.description import Kept, Node
from weave_kernels.cpu.node.projection import Projected
from weave_kernels.cpu.scan import split_channels
from weave_kernels.cpu.simd import LANES
from weave_kernels.interface import kept_widths

CACHED_FLOATS = 4 << 20  # What a last-level cache can be expected to hold.


class Gradients(NamedTuple):
    """The first three cover a part of the batch, and the others all of it."""

    y: Matrix
    u: Matrix
    BC: Matrix
    normed: Matrix
    entered: Matrix
    resized: Matrix


class Layout:
    """The middle stages take `images` at a time, so that their matrices stay in cache."""

    def __init__(self, node: Node, kept: Tensor, is_backward: bool) -> None:
        scans, pitch, wide = node.scans, node.pitch, round_up(node.channels, LANES)
        per_image, keeps = 2 * node.height * node.width, kept.numel() > 0
        kept_per_token = [count // 2 for count in kept_widths(node.channels, node.scanned)]
        of_part = [pitch, round_up(scans * (node.rank + 2 * node.states), LANES), scans * pitch]
        of_batch = [] if keeps else kept_per_token[:2]
        if is_backward:
            of_part, of_batch = (
                [*of_part, pitch, pitch, scans * pitch, 2 * scans * node.states],
                [wide, 2 * pitch, wide // 2],
            )

        busy = ceil_div(torch.get_num_threads(), scans)
        self.images = min(node.batch, max(busy, CACHED_FLOATS // (per_image * sum(of_part))))
        self.scan_width, self.scan_parts = split_channels(self.images * scans, pitch)
        if is_backward:
            of_part[-1] *= self.scan_parts

        sizes = [per_image * self.images * n for n in of_part] + [per_image * node.batch * n for n in of_batch]
        self._block = workspace(sum(sizes))
        matrices = list(map(Matrix, addresses(self._block, sizes), of_part + of_batch))
        self.projected = Projected(*matrices[:4] if is_backward else (*matrices[:3], matrices[0]))
        if is_backward:
            self.gradients = Gradients(*matrices[4:])
        if keeps:
            *starts, self.checkpoints = addresses(kept, [per_image * node.batch * n for n in kept_per_token])
        else:
            *starts, self.checkpoints = [x.data for x in matrices[3:]] + [0] * 4
        self.kept = Kept(*map(Matrix, starts, (2 * pitch, kept_per_token[1], pitch, pitch, wide)))
