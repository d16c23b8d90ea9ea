"""From in_proj's output to the scan's inputs: BatchNorm, the depthwise conv, SiLU, and the per-token projections.

An item is a segment of one row of the woven map.
"""

from typing import NamedTuple

from weave_kernels.cpu.functions import silu, silu_slope
from weave_kernels.cpu.launch import Share, ceil_div, kernel
from weave_kernels.cpu.matrices import (
    Matrix,
    add_column_sums,
    add_outer_products,
    add_to,
    below,
    blank,
    copy_rows,
    fetch,
    get,
    multiply,
    padded,
    put,
    right_of,
    transposed,
    unpad,
)
from weave_kernels.cpu.node.description import TOKENS, Kept, Node, Partials, entry_norm, own_row
from weave_kernels.cpu.norms import BatchNorm, add_rescale_sums, rescale, store_sums
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, inline, splat, subroutine
from weave_kernels.cpu.tiles import clear, transpose

_SPAN = TOKENS + 2


class Projected(NamedTuple):
    u: Matrix
    per_token: Matrix  # For each scan: the low-rank step, B and C.
    delta: Matrix


class _Segment(NamedTuple):
    first: int  # Counted through the batch.
    tokens: int
    y: int
    x: int


@inline
def _segment(node: Node, item: int) -> _Segment:
    """A row's segments are about equal, so that none is nearly empty."""
    per_row, width = ceil_div(2 * node.width, TOKENS), 2 * node.width
    row, index = divmod(item, per_row)
    x = index * width // per_row
    return _Segment(row * width + x, (index + 1) * width // per_row - x, row % node.height, x)


@subroutine
def _read_window(window: Matrix, source: Matrix, node: Node, at: _Segment, norm: BatchNorm, rescales: bool) -> None:
    """The segment and a border of one token, as three runs of `_SPAN` rows, with zeros outside the map."""
    start, stop = max(at.x - 1, 0) - at.x, min(at.x + at.tokens + 1, 2 * node.width) - at.x
    for line in range(3):
        run = below(window, line * _SPAN + 1)
        if not 0 <= at.y + line - 1 < node.height:
            clear(below(run, -1).data, _SPAN * run.pitch)
            continue
        clear(below(run, -1).data, run.pitch)
        clear(below(run, at.tokens).data, run.pitch)
        inside = below(source, at.first + (line - 1) * 2 * node.width + start)
        if rescales:
            rescale(below(run, start), inside, stop - start, norm)
        else:
            copy_rows(below(run, start), inside, stop - start, run.pitch)


@subroutine
def _convolve(out: Matrix, window: Matrix, taps: Matrix, bias: Matrix, tokens: int) -> None:
    for column in range(0, window.pitch, LANES):
        for token in range(tokens):
            put(out, token, column, get(bias, 0, column))
        for line in range(3):
            run, weights = below(window, line * _SPAN), below(taps, 3 * line)
            left, centre, right = get(weights, 0, column), get(weights, 1, column), get(weights, 2, column)
            before, here = get(run, 0, column), get(run, 1, column)
            for token in range(tokens):
                after = get(run, token + 2, column)
                put(out, token, column, get(out, token, column) + left * before + centre * here + right * after)
                before, here = here, after


@kernel
def project(share: Share, node: Node, kept: Kept, out: Projected) -> None:
    arena, weights, scanned, per_scan = share.arena, node.weights, node.scanned, node.rank + 2 * node.states
    norm, window = entry_norm(arena, node, 0), blank(arena, 3 * _SPAN, scanned)
    taps, bias = transposed(arena, weights.conv, scanned, 9), padded(arena, weights.conv_bias, 1, scanned)
    token_proj = transposed(arena, weights.token_proj, node.scans * per_scan, scanned)
    dt_proj, nothing = (
        blank(arena, node.scans * node.rank, scanned),
        Matrix(zeros(arena, node.pitch + token_proj.pitch), 0),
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
        at = _segment(node, item)
        for upcoming in (below(kept.entered, 2 * node.width), out.u, out.per_token, out.delta):
            fetch(upcoming, at.first + at.tokens, TOKENS)
        u, per_token, delta = below(out.u, at.first), below(out.per_token, at.first), below(out.delta, at.first)
        _read_window(window, kept.entered, node, at, norm, True)
        _convolve(u, window, taps, bias, at.tokens)
        for index in range(0, at.tokens * node.pitch, LANES):
            put(u, 0, index, silu(get(u, 0, index)))
        multiply(per_token, nothing, u, token_proj, at.tokens, scanned)
        for k in range(node.scans):
            low_rank = right_of(per_token, k * per_scan)
            multiply(
                right_of(delta, k * node.pitch), nothing, low_rank, below(dt_proj, k * node.rank), at.tokens, node.rank
            )


@subroutine
def _add_tap_sums(dtaps: Matrix, dconv: Matrix, window: Matrix, tokens: int) -> None:
    for column in range(0, window.pitch, LANES):
        for line in range(3):
            run, left, centre, right = below(window, line * _SPAN), splat(0.0), splat(0.0), splat(0.0)
            for token in range(tokens):
                d = get(dconv, token, column)
                left += d * get(run, token, column)
                centre += d * get(run, token + 1, column)
                right += d * get(run, token + 2, column)
            for tap, total in enumerate((left, centre, right)):
                add_to(dtaps, 3 * line + tap, column, total)


@kernel
def project_back(
    share: Share, node: Node, kept: Kept, projected: Projected, du: Matrix, ddelta: Matrix, dB: Pointer, dC: Pointer,
    dconv: Matrix, partials: Partials,
) -> None:  # fmt: skip
    """From the scan's gradients, which are per direction, to `dconv`, that of the conv's output."""
    arena, weights, scanned, rank, states = share.arena, node.weights, node.scanned, node.rank, node.states
    per_scan, mine, of = rank + 2 * states, own_row(partials, share.worker), partials.of
    norm, window, conv = entry_norm(arena, node, 0), blank(arena, 3 * _SPAN, scanned), blank(arena, TOKENS, scanned)
    taps, bias = transposed(arena, weights.conv, scanned, 9), padded(arena, weights.conv_bias, 1, scanned)
    token_proj, dt_proj = (
        padded(arena, weights.token_proj, node.scans * per_scan, scanned),
        padded(arena, weights.dt_proj, node.scans * scanned, rank),
    )
    dtoken_proj, ddt_proj = blank(arena, node.scans * per_scan, scanned), blank(arena, node.scans * rank, scanned)
    dtaps, dbias, nothing = blank(arena, 9, scanned), blank(arena, 1, scanned), Matrix(zeros(arena, dt_proj.pitch), 0)
    dper_token = blank(arena, TOKENS, node.scans * per_scan + dt_proj.pitch)
    for item in range(share.first, share.stop):
        at = _segment(node, item)
        for k in range(node.scans):
            dstep, dscan = right_of(below(ddelta, at.first), k * node.pitch), right_of(dper_token, k * per_scan)
            low_rank = right_of(below(projected.per_token, at.first), k * per_scan)
            add_outer_products(below(ddt_proj, k * rank), low_rank, dstep, at.tokens, rank)
            multiply(dscan, nothing, dstep, below(dt_proj, k * scanned), at.tokens, scanned)
            for index, source in enumerate((dB, dC)):
                rows = Matrix(source + (at.first * node.scans + k) * states, node.scans * states)
                copy_rows(right_of(dscan, rank + index * states), rows, at.tokens, states)
        add_outer_products(dtoken_proj, dper_token, below(projected.u, at.first), at.tokens, node.scans * per_scan)
        d, dscanned = below(dconv, at.first), below(du, at.first)
        multiply(d, dscanned, dper_token, token_proj, at.tokens, node.scans * per_scan)
        _read_window(window, kept.entered, node, at, norm, True)
        _convolve(conv, window, taps, bias, at.tokens)
        for column in range(0, scanned, LANES):
            for k in range(1, node.scans):
                for token in range(at.tokens):
                    add_to(d, token, column, get(dscanned, token, k * node.pitch + column))
            for token in range(at.tokens):
                put(d, token, column, get(d, token, column) * silu_slope(get(conv, token, column)))
        _add_tap_sums(dtaps, d, window, at.tokens)
        add_column_sums(dbias, d, at.tokens, scanned)
    unpad(of.token_proj + mine, dtoken_proj, node.scans * per_scan, scanned)
    unpad(of.conv_bias + mine, dbias, 1, scanned)
    transpose(of.conv + mine, 9, dtaps.data, node.pitch, 9, scanned)
    for k in range(node.scans):
        transpose(
            of.dt_proj + (mine + k * scanned * rank), rank, below(ddt_proj, k * rank).data, node.pitch, rank, scanned
        )


@kernel
def convolve_back(share: Share, node: Node, kept: Kept, dconv: Matrix, dentered: Matrix, partials: Partials) -> None:
    """The gradient of the conv's input, into the first half of `dentered`."""
    arena, scanned, mine = share.arena, node.scanned, own_row(partials, share.worker)
    norm, window, nothing = entry_norm(arena, node, 0), blank(arena, 3 * _SPAN, scanned), blank(arena, 1, scanned)
    mirrored = Matrix(below(transposed(arena, node.weights.conv, scanned, 9), 8).data, -node.pitch)
    for item in range(share.first, share.stop):
        at = _segment(node, item)
        _read_window(window, dconv, node, at, norm, False)
        _convolve(below(dentered, at.first), window, mirrored, nothing, at.tokens)
        add_rescale_sums(below(dentered, at.first), below(kept.entered, at.first), at.tokens, norm)
    store_sums(partials.of.in_bn_gain + mine, partials.of.in_bn_shift + mine, norm.sums, scanned)
