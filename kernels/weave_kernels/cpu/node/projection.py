"""From in_proj's output to the scan's inputs: BatchNorm, the depthwise conv, SiLU, and the per-token projections.

An item is a segment of one row of the woven map.
"""

from typing import NamedTuple

from weave_kernels.cpu.depthwise import (
    SEGMENT,
    Segment,
    add_tap_sums,
    blank_window,
    convolve,
    mirrored,
    open_line,
    read_window,
    segment,
)
from weave_kernels.cpu.functions import silu, silu_slope
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.matrices import (
    Matrix,
    add_column_sums,
    add_rows,
    add_to,
    below,
    blank,
    copy_rows,
    get,
    padded,
    put,
    right_of,
    transposed,
    unpad,
)
from weave_kernels.cpu.node.description import Kept, Node, Partials, entry_norm, own_row
from weave_kernels.cpu.norms import BatchNorm, add_rescale_sums, rescale, store_sums
from weave_kernels.cpu.products import (
    accumulate,
    add_outer_products,
    apply_and_fetch,
    multiply,
    weight,
    weight_gradient,
)
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, subroutine
from weave_kernels.cpu.tiles import transpose


class Projected(NamedTuple):
    u: Matrix
    per_token: Matrix  # For each scan: the low-rank step, B and C.
    delta: Matrix
    conv: Matrix  # Before the SiLU. In the forward pass, `u` takes its place.


@subroutine
def _read_rescaled(window: Matrix, source: Matrix, at: Segment, norm: BatchNorm) -> None:
    for line in range(3):
        target, inside, tokens = open_line(window, source, at, line)
        rescale(target, inside, tokens, norm)


@kernel
def project(share: Share, node: Node, kept: Kept, out: Projected) -> None:
    arena, weights, scanned, per_scan = share.arena, node.weights, node.scanned, node.rank + 2 * node.states
    norm, window = entry_norm(arena, node, 0), blank_window(arena, scanned)
    taps, bias = transposed(arena, weights.conv, scanned, 9), padded(arena, weights.conv_bias, 1, scanned)
    outputs, rounds = node.scans * per_scan, node.levels.rounds
    token_proj = weight(arena, transposed(arena, weights.token_proj, outputs, scanned), scanned, rounds)
    dt_proj, nothing = (
        blank(arena, node.scans * node.rank, scanned),
        Matrix(zeros(arena, node.pitch + token_proj.matrix.pitch), 0),
    )
    for k in range(node.scans):
        transpose(
            below(dt_proj, k * node.rank).data,
            node.pitch,
            weights.dt_proj + k * scanned * node.rank,
            node.rank,
            scanned,
            node.rank,
        )
    for item in range(share.first, share.stop):
        at = segment(item, node.height, 2 * node.width)
        u, per_token, delta = below(out.u, at.first), below(out.per_token, at.first), below(out.delta, at.first)
        _read_rescaled(window, kept.entered, at, norm)
        conv = below(out.conv, at.first)
        convolve(conv, window, taps, bias, at.tokens)
        for index in range(0, at.tokens * node.pitch, LANES):
            put(u, 0, index, silu(get(conv, 0, index)))
        upcoming = (below(kept.entered, at.width), out.u, out.per_token, out.delta)
        apply_and_fetch(per_token, nothing, u, token_proj, at.tokens, upcoming, at.first + at.tokens)
        for k in range(node.scans):
            low_rank = right_of(per_token, k * per_scan)
            multiply(
                right_of(delta, k * node.pitch), nothing, low_rank, below(dt_proj, k * node.rank), at.tokens, node.rank
            )


@kernel
def project_back(
    share: Share, node: Node, projected: Projected, du: Matrix, dBC: Matrix, dconv: Matrix, partials: Partials
) -> None:
    """From the scan's gradients, which are per direction, to `dconv`, that of the conv's output.

    The steps' gradient has taken their place in `projected`.
    A row of `dBC` is `[parts of the channels, scans, 2, states]`.
    """
    arena, weights, scanned, rank, states = share.arena, node.weights, node.scanned, node.rank, node.states
    per_scan, mine, of = rank + 2 * states, own_row(partials, share.worker), partials.of
    outputs, rounds = node.scans * per_scan, node.levels.rounds
    token_proj = weight(arena, padded(arena, weights.token_proj, outputs, scanned), outputs, rounds)
    dtoken_proj = weight_gradient(arena, blank(arena, outputs, scanned), outputs, rounds)
    dt_proj = padded(arena, weights.dt_proj, node.scans * scanned, rank)
    ddt_proj = blank(arena, node.scans * rank, scanned)
    dbias, nothing = blank(arena, 1, scanned), Matrix(zeros(arena, dt_proj.pitch), 0)
    dper_token = blank(arena, SEGMENT, node.scans * per_scan + dt_proj.pitch)
    for item in range(share.first, share.stop):
        at = segment(item, node.height, 2 * node.width)
        for k in range(node.scans):
            dstep = right_of(below(projected.delta, at.first), k * node.pitch)
            dscan = right_of(dper_token, k * per_scan)
            low_rank = right_of(below(projected.per_token, at.first), k * per_scan)
            add_outer_products(below(ddt_proj, k * rank), low_rank, dstep, at.tokens, rank)
            multiply(dscan, nothing, dstep, below(dt_proj, k * scanned), at.tokens, scanned)
            terms = right_of(below(dBC, at.first), 2 * k * states)
            copy_rows(right_of(dscan, rank), terms, at.tokens, 2 * states)
            for part in range(2 * node.scans * states, dBC.pitch, 2 * node.scans * states):
                add_rows(right_of(dscan, rank), right_of(terms, part), at.tokens, 2 * states)
        accumulate(dtoken_proj, dper_token, below(projected.u, at.first), at.tokens)
        d, dscanned = below(dconv, at.first), below(du, at.first)
        upcoming = (projected.delta, projected.per_token, projected.u, projected.conv, du, dBC)
        apply_and_fetch(d, dscanned, dper_token, token_proj, at.tokens, upcoming, at.first + at.tokens)
        for column in range(0, scanned, LANES):
            for k in range(1, node.scans):
                for token in range(at.tokens):
                    add_to(d, token, column, get(dscanned, token, k * node.pitch + column))
            for token in range(at.tokens):
                put(d, token, column, get(d, token, column) * silu_slope(get(projected.conv, at.first + token, column)))
        add_column_sums(dbias, d, at.tokens, scanned)
    unpad(of.token_proj + mine, dtoken_proj.total, outputs, scanned)
    unpad(of.conv_bias + mine, dbias, 1, scanned)
    for k in range(node.scans):
        transpose(
            of.dt_proj + (mine + k * scanned * rank), rank, below(ddt_proj, k * rank).data, node.pitch, rank, scanned
        )


@kernel
def convolve_back(share: Share, node: Node, kept: Kept, dconv: Matrix, dentered: Matrix, partials: Partials) -> None:
    """The gradient of the conv's taps, and that of its input, into the first half of `dentered`."""
    arena, scanned, mine = share.arena, node.scanned, own_row(partials, share.worker)
    norm, window, nothing = entry_norm(arena, node, 0), blank_window(arena, scanned), blank(arena, 1, scanned)
    taps = mirrored(transposed(arena, node.weights.conv, scanned, 9))
    rescaled, dtaps = blank(arena, SEGMENT, scanned), blank(arena, 9, scanned)
    for item in range(share.first, share.stop):
        at = segment(item, node.height, 2 * node.width)
        entered, d = below(kept.entered, at.first), below(dentered, at.first)
        read_window(window, dconv, at)
        convolve(d, window, taps, nothing, at.tokens)
        rescale(rescaled, entered, at.tokens, norm)
        add_tap_sums(dtaps, rescaled, window, at.tokens)
        add_rescale_sums(d, entered, at.tokens, norm)
    transpose(partials.of.conv + mine, 9, dtaps.data, node.pitch, 9, scanned)
    store_sums(partials.of.in_bn_gain + mine, partials.of.in_bn_shift + mine, norm.sums, scanned)
