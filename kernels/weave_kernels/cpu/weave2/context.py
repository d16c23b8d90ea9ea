"""From the scans' outputs to the context, which joins the sum of the levels: LayerNorm, the gate and out_proj."""

from weave_kernels.cpu.depthwise import SEGMENT
from weave_kernels.cpu.functions import silu
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.matrices import (
    Matrix,
    add_to,
    below,
    blank,
    copy_rows,
    get,
    in_pairs,
    padded,
    put,
    right_of,
    transposed,
    unpad,
)
from weave_kernels.cpu.norms import LayerNorm, layer_norm, normalise, normalise_back, store_sums
from weave_kernels.cpu.products import accumulate, apply, weight, weight_gradient
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, subroutine
from weave_kernels.cpu.tiles import clear
from weave_kernels.cpu.weave2.description import Node, Planes, Terms, cells, pixels_of


@subroutine
def _begin(arena: Pointer, node: Node) -> tuple[LayerNorm, Matrix, Matrix]:
    """The norm, and tiles for its output and for that times the gate."""
    norm = layer_norm(
        arena, node.weights.norm_gain, node.weights.norm_shift, node.scanned, node.norm_epsilon, 2 * SEGMENT
    )
    return norm, blank(arena, 2 * SEGMENT, node.scanned), blank(arena, 2 * SEGMENT, node.scanned)


@subroutine
def _gate(gated: Matrix, normed: Matrix, norm: LayerNorm, planes: Planes, first: int, tokens: int) -> None:
    scans, u, scanned = below(planes.scans, first), below(planes.activated, first), norm.channels
    for token in range(tokens):
        for column in range(0, scanned, LANES):
            both = get(scans, token, column) + get(scans, token, scanned + column)
            put(normed, token, column, get(u, token, column) + both)
    normalise(normed, normed, tokens, norm)
    for token in range(tokens):
        for column in range(0, scanned, LANES):
            put(gated, token, column, get(normed, token, column) * get(u, token, scanned + column))


@kernel
def add_context(share: Share, node: Node, planes: Planes, rectified: Matrix) -> None:
    """Completes `planes.summed`, and leaves its SiLU in `rectified`."""
    arena, channels, width = share.arena, node.levels.channels, node.levels.width
    (norm, normed, gated), context = _begin(arena, node), blank(arena, SEGMENT, channels)
    depth, nothing = 2 * node.scanned, Matrix(zeros(arena, context.pitch), 0)
    out_proj = weight(arena, transposed(arena, node.weights.out_proj, channels, depth), depth, node.levels.rounds)
    for item in range(share.first, share.stop):
        at = cells(node, item)
        _gate(gated, normed, norm, planes, 2 * at.first, 2 * at.tokens)
        apply(context, nothing, in_pairs(gated), out_proj, at.tokens)
        first, lines, count = pixels_of(node, at)
        for start in range(first, first + lines * width, width):
            for pixel in range(count):
                for column in range(0, channels, LANES):
                    x = get(planes.summed, start + pixel, column) + get(context, pixel >> 1, column)
                    put(planes.summed, start + pixel, column, x)
                    put(rectified, start + pixel, column, silu(x))


@kernel
def context_back(share: Share, node: Node, planes: Planes, dsummed: Matrix, dactivated: Matrix, terms: Terms) -> None:
    """Fills the first columns of `dactivated`: the gradient of the scans' sum, in u's place, and that of the gate."""
    arena, channels, width, scanned = share.arena, node.levels.channels, node.levels.width, node.scanned
    (norm, normed, gated), dcontext = _begin(arena, node), blank(arena, SEGMENT, channels)
    out_proj = weight(arena, padded(arena, node.weights.out_proj, channels, 2 * scanned), channels, node.levels.rounds)
    dout_proj = weight_gradient(arena, blank(arena, channels, 2 * scanned), channels, node.levels.rounds)
    d, nothing = blank(arena, 2 * SEGMENT, scanned), Matrix(zeros(arena, 2 * scanned), 0)
    for item in range(share.first, share.stop):
        at = cells(node, item)
        (first, lines, count), tokens = pixels_of(node, at), 2 * at.tokens
        clear(dcontext.data, at.tokens * dcontext.pitch)
        for start in range(first, first + lines * width, width):
            for pixel in range(count):
                for column in range(0, channels, LANES):
                    add_to(dcontext, pixel >> 1, column, get(dsummed, start + pixel, column))
        _gate(gated, normed, norm, planes, 2 * at.first, tokens)
        accumulate(dout_proj, dcontext, in_pairs(gated), at.tokens)
        apply(in_pairs(d), nothing, dcontext, out_proj, at.tokens)
        gate, out = right_of(below(planes.activated, 2 * at.first), scanned), below(dactivated, 2 * at.first)
        for token in range(tokens):
            for column in range(0, scanned, LANES):
                put(out, token, scanned + column, get(d, token, column) * get(normed, token, column))
                put(d, token, column, get(d, token, column) * get(gate, token, column))
        normalise_back(d, tokens, norm)
        copy_rows(out, d, tokens, scanned)
    mine, of = share.worker * terms.stride, terms.of
    unpad(of.out_proj + mine, dout_proj.total, channels, 2 * scanned)
    store_sums(of.norm_gain + mine, of.norm_shift + mine, norm.sums, scanned)
