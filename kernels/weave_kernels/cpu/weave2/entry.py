"""From the two levels to their weighted sum, and to the scan's inputs at half their size."""

from weave_kernels.constants import LOG2_E
from weave_kernels.cpu.depthwise import SEGMENT
from weave_kernels.cpu.functions import exp2, sigmoid, silu, silu_slope, softplus
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.levels import input_weights, input_weights_back, read_neighbour
from weave_kernels.cpu.maps import Map, read, write
from weave_kernels.cpu.matrices import (
    Matrix,
    add_column_sums,
    add_to,
    below,
    blank,
    get,
    padded,
    put,
    right_of,
    transposed,
    unpad,
)
from weave_kernels.cpu.products import accumulate, apply, weight, weight_gradient
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, inline, load, splat, subroutine
from weave_kernels.cpu.tiles import clear
from weave_kernels.cpu.weave2.description import Node, Planes, Terms, cells, pixels_of
from weave_kernels.cpu.weave2.scan import ScanGradients


@inline
def _share_of_cell(pixel: int, count: int, lines: int) -> float:
    """A cell at an odd edge has fewer pixels."""
    return (0.5 if pixel | 1 < count else 1.0) * (0.5 if lines == 2 else 1.0)


@subroutine
def _activate(activated: Matrix, projected: Matrix, tokens: int, node: Node) -> None:
    decays = right_of(activated, projected.pitch - node.content)
    for token in range(tokens):
        for column in range(0, node.content, LANES):
            put(activated, token, column, silu(get(projected, token, column)))
        for column in range(node.content, projected.pitch, LANES):
            dt = softplus(get(projected, token, column))
            put(activated, token, column, dt)
            put(decays, token, column, exp2(dt * -LOG2_E))


@kernel
def enter(share: Share, node: Node, planes: Planes, own: Map, neighbour: Map) -> None:
    arena, levels, channels, outputs = share.arena, node.levels, node.levels.channels, node.content + node.heads
    weights = input_weights(arena, levels, node.weights.input_weights)
    own_weight, neighbour_weight = splat(weights[0]), splat(weights[1])
    in_proj, bias = (
        weight(arena, transposed(arena, node.weights.in_proj, outputs, channels), channels, levels.rounds),
        padded(arena, node.weights.in_bias, 1, outputs),
    )
    resized, tokens = blank(arena, 2 * SEGMENT, channels), blank(arena, 2 * SEGMENT, channels)
    projected = blank(arena, 2 * SEGMENT, outputs)
    for item in range(share.first, share.stop):
        at = cells(node, item)
        first, lines, count = pixels_of(node, at)
        if planes.tokens.pitch:
            tokens, projected = below(planes.tokens, 2 * at.first), below(planes.projected, 2 * at.first)
        clear(tokens.data, 2 * at.tokens * tokens.pitch)
        for start in range(first, first + lines * levels.width, levels.width):
            read_neighbour(resized, levels, neighbour, start, count)
            for pixel in range(count):
                part = splat(_share_of_cell(pixel, count, lines))
                for column in range(0, channels, LANES):
                    x1 = own_weight * read(own, start + pixel, column)
                    x2 = neighbour_weight * get(resized, pixel, column)
                    put(planes.summed, start + pixel, column, x1 + x2)
                    add_to(tokens, pixel & -2, column, x1 * part)
                    add_to(tokens, pixel | 1, column, x2 * part)
        apply(projected, Matrix(bias.data, 0), tokens, in_proj, 2 * at.tokens)
        _activate(below(planes.activated, 2 * at.first), projected, 2 * at.tokens, node)


@subroutine
def _activate_back(d: Matrix, first: int, tokens: int, node: Node, planes: Planes, scans: ScanGradients) -> None:
    """Adds the scans' terms to `d`, which has those of the skip and the gate, and takes it through the activations."""
    scanned, both = node.scanned, 2 * node.states
    for row in range(tokens):
        token = first + row
        for column in range(0, scanned, LANES):
            add_to(d, row, column, get(scans.u, token, column) + get(scans.u, token, scanned + column))
        for column in range(0, both, LANES):
            total = splat(0.0)
            for scan in range(2 * node.heads):
                total += get(scans.BC, token, scan * both + column)
            put(d, row, 2 * scanned + column, total)
        for column in range(0, node.content, LANES):
            put(d, row, column, get(d, row, column) * silu_slope(get(planes.projected, token, column)))
    for column in range(node.content, d.pitch, LANES):
        for row in range(tokens):
            put(d, row, column, splat(0.0))
    for head in range(node.heads):
        forwards, backwards = below(scans.dt, head).data + first, below(scans.dt, node.heads + head).data + first
        for row in range(tokens):
            d.data[row * d.pitch + node.content + head] = forwards[row] + backwards[row]
    for column in range(node.content, d.pitch, LANES):
        for row in range(tokens):
            put(d, row, column, get(d, row, column) * sigmoid(get(planes.projected, first + row, column)))


@kernel
def enter_back(
    share: Share, node: Node, planes: Planes, own: Map, neighbour: Map, dsummed: Matrix, dactivated: Matrix,
    scans: ScanGradients, down: Map, dresized: Map, terms: Terms,
) -> None:  # fmt: skip
    arena, levels, channels, outputs = share.arena, node.levels, node.levels.channels, node.content + node.heads
    weights, dweights = input_weights(arena, levels, node.weights.input_weights), zeros(arena, 2 * LANES)
    own_weight, neighbour_weight = splat(weights[0]), splat(weights[1])
    in_proj = weight(arena, padded(arena, node.weights.in_proj, outputs, channels), outputs, levels.rounds)
    din_proj = weight_gradient(arena, blank(arena, outputs, channels), outputs, levels.rounds)
    resized, dtokens = blank(arena, 2 * SEGMENT, channels), blank(arena, 2 * SEGMENT, channels)
    dbias, nothing = blank(arena, 1, outputs), Matrix(zeros(arena, dtokens.pitch), 0)
    for item in range(share.first, share.stop):
        at = cells(node, item)
        (first, lines, count), tokens, d = pixels_of(node, at), 2 * at.tokens, below(dactivated, 2 * at.first)
        _activate_back(d, 2 * at.first, tokens, node, planes, scans)
        add_column_sums(dbias, d, tokens, outputs)
        accumulate(din_proj, d, below(planes.tokens, 2 * at.first), tokens)
        apply(dtokens, nothing, d, in_proj, tokens)
        for start in range(first, first + lines * levels.width, levels.width):
            read_neighbour(resized, levels, neighbour, start, count)
            own_terms = neighbour_terms = splat(0.0)
            for pixel in range(count):
                part = splat(_share_of_cell(pixel, count, lines))
                for column in range(0, channels, LANES):
                    dsum = get(dsummed, start + pixel, column)
                    d1 = dsum + get(dtokens, pixel & -2, column) * part
                    d2 = dsum + get(dtokens, pixel | 1, column) * part
                    own_terms += d1 * read(own, start + pixel, column)
                    neighbour_terms += d2 * get(resized, pixel, column)
                    write(down, start + pixel, column, d1 * own_weight)
                    write(dresized, start + pixel, column, d2 * neighbour_weight)
            dweights[0], dweights[LANES] = load(dweights, 0) + own_terms, load(dweights, LANES) + neighbour_terms
    mine, of = share.worker * terms.stride, terms.of
    unpad(of.in_proj + mine, din_proj.total, outputs, channels)
    unpad(of.in_bias + mine, dbias, 1, outputs)
    if levels.weighted:
        input_weights_back(of.input_weights + mine, node.weights.input_weights, weights, dweights)
