"""The separable convolution and its BatchNorm, beside the identity path. An item is a segment of a row of pixels."""

from weave_kernels.cpu.depthwise import SEGMENT, add_tap_sums, blank_window, convolve, mirrored, read_window, segment
from weave_kernels.cpu.functions import sigmoid
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.maps import Map, lines_of, read, read_pixels, write
from weave_kernels.cpu.matrices import (
    Matrix,
    below,
    blank,
    get,
    padded,
    put,
    transposed,
    unpad,
)
from weave_kernels.cpu.moments import tally
from weave_kernels.cpu.norms import (
    BatchNorm,
    add_rescale_sums,
    batch_norm,
    gather_sums,
    rescale,
    rescale_back,
    store_sums,
)
from weave_kernels.cpu.products import accumulate, apply_and_fetch, weight, weight_gradient
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, subroutine
from weave_kernels.cpu.tiles import transpose
from weave_kernels.cpu.weave2.description import Node, Planes, Terms


@subroutine
def _norm(arena: Pointer, node: Node) -> BatchNorm:
    weights, (mean, variance) = node.weights, node.moments
    return batch_norm(arena, weights.bn_gain, weights.bn_shift, mean, variance, node.levels.channels, node.bn_epsilon)


@kernel
def finish(share: Share, node: Node, planes: Planes, rectified: Matrix, tallies: Matrix, out: Map) -> None:
    """With the batch's own moments it is two launches: one with `tallies`, then one without `rectified`."""
    arena, channels = share.arena, node.levels.channels
    taps, rounds = transposed(arena, node.weights.depthwise, channels, 9), node.levels.rounds
    pointwise = weight(arena, transposed(arena, node.weights.pointwise, channels, channels), channels, rounds)
    norm, window, nothing = _norm(arena, node), blank_window(arena, channels), Matrix(zeros(arena, taps.pitch), 0)
    convolved = normed = blank(arena, SEGMENT, channels)
    mixed = blank(arena, SEGMENT, channels)
    for item in range(share.first, share.stop):
        at = segment(item, node.levels.height, node.levels.width)
        if planes.mixed.pitch:
            convolved, mixed = below(planes.convolved, at.first), below(planes.mixed, at.first)
        if rectified.pitch:
            read_window(window, rectified, at)
            convolve(convolved, window, taps, nothing, at.tokens)
            upcoming = (below(rectified, at.width), planes.summed, lines_of(out))
            apply_and_fetch(mixed, nothing, convolved, pointwise, at.tokens, upcoming, at.first + at.tokens)
        if tallies.pitch:
            tally(tallies, share.worker, mixed, at.tokens)
            continue
        rescale(normed, mixed, at.tokens, norm)
        for pixel in range(at.tokens):
            for column in range(0, channels, LANES):
                total = get(planes.summed, at.first + pixel, column) + get(normed, pixel, column)
                write(out, at.first + pixel, column, total)


@kernel
def sum_for_norm(share: Share, node: Node, planes: Planes, dout: Map, terms: Terms) -> None:
    channels, mine = node.levels.channels, share.worker * terms.stride
    norm, d = _norm(share.arena, node), blank(share.arena, SEGMENT, channels)
    for item in range(share.first, share.stop):
        at = segment(item, node.levels.height, node.levels.width)
        read_pixels(d, dout, at.first, at.tokens)
        add_rescale_sums(d, below(planes.mixed, at.first), at.tokens, norm)
    store_sums(terms.of.bn_gain + mine, terms.of.bn_shift + mine, norm.sums, channels)


@kernel
def mix_back(
    share: Share, node: Node, planes: Planes, dout: Map, part: float, dconvolved: Matrix, terms: Terms
) -> None:
    """`part` is one pixel's weight in the moments."""
    arena, channels = share.arena, node.levels.channels
    norm, d, nothing = _norm(arena, node), blank(arena, SEGMENT, channels), Matrix(zeros(arena, dconvolved.pitch), 0)
    gather_sums(norm, terms.of.bn_gain, terms.of.bn_shift, terms.workers, terms.stride)
    pointwise = weight(arena, padded(arena, node.weights.pointwise, channels, channels), channels, node.levels.rounds)
    dpointwise = weight_gradient(arena, blank(arena, channels, channels), channels, node.levels.rounds)
    for item in range(share.first, share.stop):
        at = segment(item, node.levels.height, node.levels.width)
        read_pixels(d, dout, at.first, at.tokens)
        rescale_back(d, d, below(planes.mixed, at.first), at.tokens, norm, part)
        accumulate(dpointwise, d, below(planes.convolved, at.first), at.tokens)
        upcoming, later = (lines_of(dout), planes.mixed, planes.convolved), at.first + at.tokens
        apply_and_fetch(below(dconvolved, at.first), nothing, d, pointwise, at.tokens, upcoming, later)
    unpad(terms.of.pointwise + share.worker * terms.stride, dpointwise.total, channels, channels)


@kernel
def convolve_back(
    share: Share, node: Node, planes: Planes, dout: Map, dconvolved: Matrix, dsummed: Matrix, terms: Terms
) -> None:
    arena, channels = share.arena, node.levels.channels
    taps, dtaps = mirrored(transposed(arena, node.weights.depthwise, channels, 9)), blank(arena, 9, channels)
    window, nothing = blank_window(arena, channels), blank(arena, 1, channels)
    d, rectified = blank(arena, SEGMENT, channels), blank(arena, SEGMENT, channels)
    for item in range(share.first, share.stop):
        at = segment(item, node.levels.height, node.levels.width)
        read_window(window, dconvolved, at)
        convolve(d, window, taps, nothing, at.tokens)
        for row in range(at.tokens):
            pixel = at.first + row
            for column in range(0, channels, LANES):
                x, direct = get(planes.summed, pixel, column), read(dout, pixel, column)
                gate = sigmoid(x)
                put(rectified, row, column, x * gate)
                put(dsummed, pixel, column, direct + get(d, row, column) * (gate + x * gate * (1.0 - gate)))
        add_tap_sums(dtaps, rectified, window, at.tokens)
    transpose(terms.of.depthwise + share.worker * terms.stride, 9, dtaps.data, dtaps.pitch, 9, channels)
