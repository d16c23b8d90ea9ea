"""From the two maps to the scan's side of the node: resize, weight, SiLU, LayerNorm and in_proj."""

from typing import NamedTuple

from weave_kernels.cpu.functions import silu, silu_slope
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.levels import input_weights, input_weights_back, read_neighbour
from weave_kernels.cpu.maps import Map, lines_of, read_pixels, write_pixels
from weave_kernels.cpu.matrices import (
    Matrix,
    below,
    blank,
    copy_rows,
    fetch,
    get,
    padded,
    put,
    right_of,
    transposed,
    unpad,
)
from weave_kernels.cpu.moments import tally
from weave_kernels.cpu.node.description import TOKENS, Kept, Node, Partials, entry_norm, own_row, tile_of_pixels
from weave_kernels.cpu.norms import (
    LayerNorm,
    gather_sums,
    layer_norm,
    normalise,
    normalise_back,
    rescale_back,
    store_sums,
)
from weave_kernels.cpu.products import (
    accumulate,
    apply,
    apply_and_fetch,
    weight,
    weight_gradient,
)
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, inline, load, splat, subroutine


class _Inputs(NamedTuple):
    raw: Matrix
    normed: Matrix
    norm: LayerNorm
    weights: Pointer


@subroutine
def _inputs(arena: Pointer, node: Node) -> _Inputs:
    given = node.weights
    weights = input_weights(arena, node.levels, given.input_weights)
    norm = layer_norm(arena, given.norm_gain, given.norm_shift, node.channels, node.epsilons.norm, TOKENS)
    return _Inputs(blank(arena, TOKENS, node.channels), blank(arena, TOKENS, node.channels), norm, weights)


@inline
def _every_other(x: Matrix, half: int) -> Matrix:
    return Matrix(x.data + half * x.pitch, 2 * x.pitch)


@subroutine
def _read(inputs: _Inputs, node: Node, own: Map, neighbour: Map, first: int, count: int) -> None:
    raw, channels = inputs.raw, node.channels
    read_pixels(_every_other(raw, 0), own, first, count)
    read_neighbour(_every_other(raw, 1), node.levels, neighbour, first, count)
    if node.levels.weighted:
        own_weight, neighbour_weight = inputs.weights[0], inputs.weights[1]
        for column in range(0, channels, LANES):
            for row in range(0, 2 * count, 2):
                x1, x2 = silu(get(raw, row, column) * own_weight), silu(get(raw, row + 1, column) * neighbour_weight)
                put(inputs.normed, row, column, x1)
                put(inputs.normed, row + 1, column, x2)
    normalise(inputs.normed, inputs.normed if node.levels.weighted else raw, 2 * count, inputs.norm)


@kernel
def enter(share: Share, node: Node, kept: Kept, own: Map, neighbour: Map) -> None:
    arena, scanned = share.arena, node.scanned
    inputs, nothing = _inputs(arena, node), Matrix(zeros(arena, node.pitch), 0)
    rounds, in_proj = node.levels.rounds, node.weights.in_proj
    content = weight(arena, transposed(arena, in_proj, scanned, scanned), scanned, rounds)
    gate = weight(arena, transposed(arena, in_proj + scanned * scanned, scanned, scanned), scanned, rounds)
    for tile in range(share.first, share.stop):
        first, count = tile_of_pixels(node, tile)
        for upcoming in (kept.entered, kept.passed):
            fetch(upcoming, 2 * first + TOKENS, TOKENS)
        fetch(lines_of(own), first + count, count)
        _read(inputs, node, own, neighbour, first, count)
        entered = below(kept.entered, 2 * first)
        apply(entered, nothing, inputs.normed, content, 2 * count)
        apply(right_of(entered, node.pitch), nothing, inputs.normed, gate, 2 * count)
        if node.tallies.pitch:
            tally(node.tallies, share.worker, entered, 2 * count)
        copy_rows(below(kept.passed, 2 * first), right_of(inputs.normed, scanned), 2 * count, node.channels - scanned)


@subroutine
def _weigh_back(d: Matrix, raw: Matrix, count: int, gain: float, dweight: Pointer) -> None:
    total = splat(0.0)
    for column in range(0, raw.pitch // 2, LANES):
        for row in range(count):
            x = get(raw, row, column)
            dweighted = get(d, row, column) * silu_slope(x * gain)
            total += dweighted * x
            put(d, row, column, dweighted * gain)
    dweight[0] = load(dweight, 0) + total


@kernel
def enter_back(
    share: Share, node: Node, kept: Kept, own: Map, neighbour: Map, dentered: Matrix, dnormed: Matrix,
    down: Map, dresized: Map, partials: Partials,
) -> None:  # fmt: skip
    """`dentered` is the gradient after BatchNorm. Of `dnormed`, only the passed channels are read."""
    arena, scanned, channels, mine, of = (
        share.arena,
        node.scanned,
        node.channels,
        own_row(partials, share.worker),
        partials.of,
    )
    inputs, norms = _inputs(arena, node), (entry_norm(arena, node, 0), entry_norm(arena, node, 1))
    for half in range(2):
        gather_sums(
            norms[half],
            of.in_bn_gain + half * scanned,
            of.in_bn_shift + half * scanned,
            partials.rows,
            partials.stride,
        )
    in_proj, total = padded(arena, node.weights.in_proj, 2 * scanned, scanned), blank(arena, 2 * scanned, scanned)
    rounds = node.levels.rounds
    halves = weight(arena, in_proj, scanned, rounds), weight(arena, below(in_proj, scanned), scanned, rounds)
    dcontent = weight_gradient(arena, total, scanned, rounds)
    dhalves = dcontent, weight_gradient(arena, below(total, scanned), scanned, rounds)
    d, dhalf, dinput_weights = blank(arena, TOKENS, channels), blank(arena, TOKENS, scanned), zeros(arena, 2 * LANES)
    nothing, own_by_token = Matrix(zeros(arena, node.pitch), 0), lines_of(own, 2)
    for tile in range(share.first, share.stop):
        first, count = tile_of_pixels(node, tile)
        _read(inputs, node, own, neighbour, first, count)
        for half in range(2):
            dout, entered = below(dentered, 2 * first), below(kept.entered, 2 * first)
            rescale_back(
                dhalf,
                right_of(dout, half * node.pitch),
                right_of(entered, half * node.pitch),
                2 * count,
                norms[half],
                partials.share,
            )
            accumulate(dhalves[half], dhalf, inputs.normed, 2 * count)
            upcoming = (kept.entered, own_by_token) if half else (dentered, dnormed)
            apply_and_fetch(d, d if half else nothing, dhalf, halves[half], 2 * count, upcoming, 2 * first + TOKENS)
        copy_rows(right_of(d, scanned), right_of(below(dnormed, 2 * first), scanned), 2 * count, channels - scanned)
        normalise_back(d, 2 * count, inputs.norm)
        for half, target in enumerate((down, dresized)):
            if node.levels.weighted:
                _weigh_back(
                    _every_other(d, half),
                    _every_other(inputs.raw, half),
                    count,
                    inputs.weights[half],
                    dinput_weights + half * LANES,
                )
            write_pixels(target, first, _every_other(d, half), count)
    unpad(of.in_proj + mine, total, 2 * scanned, scanned)
    store_sums(of.norm_gain + mine, of.norm_shift + mine, inputs.norm.sums, channels)
    if node.levels.weighted:
        input_weights_back(of.input_weights + mine, node.weights.input_weights, inputs.weights, dinput_weights)
