"""From the scan's output to the node's: LayerNorm, the gate and out_proj, then BatchNorm, the mix and GELU."""

from typing import NamedTuple

from weave_kernels.cpu.functions import gelu, gelu_slope, silu, silu_slope
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.maps import Map, lines_of, read_pixels, write_pixels
from weave_kernels.cpu.matrices import (
    Matrix,
    add_column_sums,
    add_to,
    below,
    blank,
    copy_rows,
    fetch,
    get,
    in_pairs,
    padded,
    put,
    right_of,
    transposed,
    unpad,
)
from weave_kernels.cpu.moments import tally
from weave_kernels.cpu.node.description import (
    PIXELS,
    TOKENS,
    Kept,
    Node,
    Partials,
    entry_norm,
    exit_norm,
    own_row,
    tile_of_pixels,
)
from weave_kernels.cpu.norms import (
    BatchNorm,
    LayerNorm,
    add_rescale_sums,
    gather_sums,
    layer_norm,
    normalise,
    normalise_back,
    rescale,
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
from weave_kernels.cpu.simd import LANES, Pointer, subroutine
from weave_kernels.cpu.tiles import transpose


class _Gate(NamedTuple):
    norm: LayerNorm
    z_norm: BatchNorm
    normed: Matrix
    z: Matrix
    gated: Matrix


@subroutine
def _gate(arena: Pointer, node: Node) -> _Gate:
    weights, scanned = node.weights, node.scanned
    norm = layer_norm(arena, weights.out_norm_gain, weights.out_norm_shift, scanned, node.epsilons.out_norm, TOKENS)
    normed, z, gated = blank(arena, TOKENS, scanned), blank(arena, TOKENS, scanned), blank(arena, TOKENS, scanned)
    return _Gate(norm, entry_norm(arena, node, 1), normed, z, gated)


@subroutine
def _apply(gate: _Gate, y: Matrix, raw_z: Matrix, tokens: int) -> None:
    normalise(gate.normed, y, tokens, gate.norm)
    rescale(gate.z, raw_z, tokens, gate.z_norm)
    for index in range(0, tokens * gate.z.pitch, LANES):
        put(gate.gated, 0, index, get(gate.normed, 0, index) * silu(get(gate.z, 0, index)))


@subroutine
def _join(joined: Matrix, projected: Matrix, passed: Matrix, tokens: int, node: Node, norm: BatchNorm) -> None:
    rescale(joined, projected, tokens, norm)
    copy_rows(right_of(joined, node.scanned), passed, tokens, node.channels - node.scanned)


@kernel
def finish(
    share: Share, node: Node, kept: Kept, scans: Matrix, out: Map, keeps: bool, gates: bool, mixes: bool
) -> None:
    """With the batch's own moments, `gates` and `mixes` are two launches, since the second needs all of the first."""
    arena, weights, scanned, channels = share.arena, node.weights, node.scanned, node.channels
    gate, norm, rounds = _gate(arena, node), exit_norm(arena, node), node.levels.rounds
    out_proj = weight(arena, transposed(arena, weights.out_proj, scanned, scanned), scanned, rounds)
    y, projected = blank(arena, TOKENS, scanned), blank(arena, TOKENS, scanned)
    joined, mixed, result = (
        blank(arena, TOKENS, channels),
        blank(arena, PIXELS, channels),
        blank(arena, PIXELS, channels),
    )
    mix, bias = blank(arena, 2 * joined.pitch, channels), Matrix(padded(arena, weights.mix_bias, 1, channels).data, 0)
    for half in range(2):
        transpose(
            below(mix, half * joined.pitch).data,
            mix.pitch,
            weights.mix + half * channels,
            2 * channels,
            channels,
            channels,
        )
    mixer, nothing = weight(arena, mix, 2 * joined.pitch, rounds), Matrix(zeros(arena, node.pitch), 0)
    for tile in range(share.first, share.stop):
        first, count = tile_of_pixels(node, tile)
        for upcoming in (
            scans if gates else kept.projected,
            kept.entered if gates else nothing,
            kept.passed if mixes else nothing,
        ):
            fetch(upcoming, 2 * first + TOKENS, TOKENS)
        if keeps:
            y, projected, mixed = below(kept.y, 2 * first), below(kept.projected, 2 * first), below(kept.mixed, first)
        if gates:
            copy_rows(y, below(scans, 2 * first), 2 * count, node.pitch)
            for column in range(0, scanned, LANES):
                for k in range(1, node.scans):
                    for token in range(2 * count):
                        add_to(y, token, column, get(scans, 2 * first + token, k * node.pitch + column))
            _apply(gate, y, right_of(below(kept.entered, 2 * first), node.pitch), 2 * count)
            apply(projected, nothing, gate.gated, out_proj, 2 * count)
            if node.tallies.pitch:
                tally(right_of(node.tallies, 2 * node.pitch), share.worker, projected, 2 * count)
        if mixes:
            _join(joined, projected, below(kept.passed, 2 * first), 2 * count, node, norm)
            apply(mixed, bias, in_pairs(joined), mixer, count)
            for index in range(0, count * mixed.pitch, LANES):
                put(result, 0, index, gelu(get(mixed, 0, index)))
            write_pixels(out, first, result, count)


@kernel
def mix_back(share: Share, node: Node, kept: Kept, dout: Map, djoined: Matrix, partials: Partials) -> None:
    arena, channels, mine, of = (
        share.arena,
        node.channels,
        own_row(partials, share.worker),
        partials.of,
    )
    norm, joined, d = exit_norm(arena, node), blank(arena, TOKENS, channels), blank(arena, PIXELS, channels)
    rounds, dbias = node.levels.rounds, blank(arena, 1, channels)
    mix = weight(arena, in_pairs(padded(arena, node.weights.mix, 2 * channels, channels)), channels, rounds)
    total, nothing = blank(arena, 2 * channels, channels), Matrix(zeros(arena, mix.matrix.pitch), 0)
    dmix = weight_gradient(arena, in_pairs(total), channels, rounds)
    for tile in range(share.first, share.stop):
        first, count = tile_of_pixels(node, tile)
        read_pixels(d, dout, first, count)
        for index in range(0, count * d.pitch, LANES):
            put(d, 0, index, get(d, 0, index) * gelu_slope(get(kept.mixed, first, index)))
        projected = below(kept.projected, 2 * first)
        _join(joined, projected, below(kept.passed, 2 * first), 2 * count, node, norm)
        add_column_sums(dbias, d, count, channels)
        accumulate(dmix, d, in_pairs(joined), count)
        upcoming = (lines_of(dout), kept.mixed, in_pairs(kept.projected), in_pairs(kept.passed))
        apply_and_fetch(in_pairs(below(djoined, 2 * first)), nothing, d, mix, count, upcoming, first + PIXELS)
        add_rescale_sums(below(djoined, 2 * first), projected, 2 * count, norm)
    unpad(of.mix + mine, total, 2 * channels, channels)
    unpad(of.mix_bias + mine, dbias, 1, channels)
    store_sums(of.out_bn_gain + mine, of.out_bn_shift + mine, norm.sums, node.scanned)


@kernel
def gate_back(
    share: Share, node: Node, kept: Kept, djoined: Matrix, dy: Matrix, dentered: Matrix, partials: Partials
) -> None:
    """The gradient of the summed scans, and that of the gate, into the second half of `dentered`."""
    arena, scanned, mine, of = share.arena, node.scanned, own_row(partials, share.worker), partials.of
    gate, norm, dprojected = _gate(arena, node), exit_norm(arena, node), blank(arena, TOKENS, scanned)
    gather_sums(norm, of.out_bn_gain, of.out_bn_shift, partials.rows, partials.stride)
    out_proj = weight(arena, padded(arena, node.weights.out_proj, scanned, scanned), scanned, node.levels.rounds)
    dout_proj = weight_gradient(arena, blank(arena, scanned, scanned), scanned, node.levels.rounds)
    nothing = Matrix(zeros(arena, node.pitch), 0)
    for tile in range(share.first, share.stop):
        first, count = tile_of_pixels(node, tile)
        token, tokens = 2 * first, 2 * count
        raw_z, dz, d = (
            right_of(below(kept.entered, token), node.pitch),
            right_of(below(dentered, token), node.pitch),
            below(dy, token),
        )
        _apply(gate, below(kept.y, token), raw_z, tokens)
        rescale_back(dprojected, below(djoined, token), below(kept.projected, token), tokens, norm, partials.share)
        accumulate(dout_proj, dprojected, gate.gated, tokens)
        upcoming = (kept.y, kept.entered, kept.projected)
        apply_and_fetch(d, nothing, dprojected, out_proj, tokens, upcoming, token + TOKENS)
        for column in range(0, scanned, LANES):
            for row in range(tokens):
                dgated, z = get(d, row, column), get(gate.z, row, column)
                put(dz, row, column, dgated * get(gate.normed, row, column) * silu_slope(z))
                put(d, row, column, dgated * silu(z))
        normalise_back(d, tokens, gate.norm)
        add_rescale_sums(dz, raw_z, tokens, gate.z_norm)
    unpad(of.out_proj + mine, dout_proj.total, scanned, scanned)
    store_sums(of.out_norm_gain + mine, of.out_norm_shift + mine, gate.norm.sums, scanned)
    store_sums(of.in_bn_gain + (mine + scanned), of.in_bn_shift + (mine + scanned), gate.z_norm.sums, scanned)
