"""What the kernels of a WMF2 node are given. A cell is 2x2 pixels, and two tokens: one for each level."""

from typing import NamedTuple

from weave_kernels.cpu.depthwise import Segment, segment
from weave_kernels.cpu.launch import ceil_div
from weave_kernels.cpu.levels import Levels
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.simd import inline
from weave_kernels.interface import Weave2Moments, Weave2Weights


class Node(NamedTuple):
    levels: Levels
    heads: int
    head_width: int
    states: int
    scanned: int
    content: int  # The columns of a projected token ahead of its steps: u, the gate, B and C.
    weights: Weave2Weights
    moments: Weave2Moments
    norm_epsilon: float
    bn_epsilon: float


class Planes(NamedTuple):
    """Those of `interface.weave2_planes`. Inference has only `activated`, `scans` and `summed`."""

    tokens: Matrix
    projected: Matrix
    activated: Matrix
    scans: Matrix
    summed: Matrix
    convolved: Matrix
    mixed: Matrix


class Terms(NamedTuple):
    """Each worker's terms of the weights' gradients, `stride` floats apart."""

    of: Weave2Weights
    stride: int
    workers: int


@inline
def cells(node: Node, item: int) -> Segment:
    return segment(item, ceil_div(node.levels.height, 2), ceil_div(node.levels.width, 2))


@inline
def pixels_of(node: Node, at: Segment) -> tuple[int, int, int]:
    """The first pixel of a segment of cells, counted through the batch; its lines; and the pixels in each."""
    height, width, image = node.levels.height, node.levels.width, at.first // (at.height * at.width)
    return (
        (image * height + 2 * at.y) * width + 2 * at.x,
        min(2, height - 2 * at.y),
        min(2 * at.tokens, width - 2 * at.x),
    )
