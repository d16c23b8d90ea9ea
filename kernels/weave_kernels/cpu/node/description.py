"""What the kernels of a node are given. A pixel is two tokens: the node's own level, then the neighbour."""

from typing import NamedTuple

from weave_kernels.cpu.levels import Levels
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.norms import BatchNorm, batch_norm
from weave_kernels.cpu.simd import Pointer, inline, subroutine
from weave_kernels.interface import Epsilons, Moments, NodeWeights

PIXELS = 24
TOKENS = 2 * PIXELS


class Node(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int
    scanned: int
    scans: int
    states: int
    rank: int
    pitch: int  # The scanned channels with their padding.
    levels: Levels
    weights: NodeWeights
    moments: Moments
    epsilons: Epsilons
    tallies: Matrix  # Of the scan's input, its gate and out_proj's output. Pitch 0 if the moments are not measured.


class Kept(NamedTuple):
    """The planes of `interface.plane_shapes`. Inference has only the first two."""

    entered: Matrix
    passed: Matrix
    y: Matrix
    projected: Matrix
    mixed: Matrix


class Partials(NamedTuple):
    """Rows of terms of the weights' gradients, `stride` floats apart. Workers write one each, from `first`."""

    of: NodeWeights
    stride: int
    rows: int
    share: float  # One token's weight in the BatchNorms' moments.
    first: int


@inline
def own_row(partials: Partials, worker: int) -> int:
    """Where a worker's terms start, in floats."""
    return (partials.first + worker) * partials.stride


@inline
def tile_of_pixels(node: Node, tile: int) -> tuple[int, int]:
    """The first pixel, counted through the batch, and how many there are."""
    return tile * PIXELS, min(PIXELS, node.batch * node.height * node.width - tile * PIXELS)


@subroutine
def entry_norm(arena: Pointer, node: Node, half: int) -> BatchNorm:
    """Half 0 is for the scan's input, half 1 for its gate."""
    weights, moments, first = node.weights, node.moments, half * node.scanned
    gain, shift = weights.in_bn_gain + first, weights.in_bn_shift + first
    return batch_norm(
        arena, gain, shift, moments.in_mean + first, moments.in_variance + first, node.scanned, node.epsilons.in_bn
    )


@subroutine
def exit_norm(arena: Pointer, node: Node) -> BatchNorm:
    weights, moments = node.weights, node.moments
    gain, shift = weights.out_bn_gain, weights.out_bn_shift
    return batch_norm(arena, gain, shift, moments.out_mean, moments.out_variance, node.scanned, node.epsilons.out_bn)
