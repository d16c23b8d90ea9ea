"""From the scan's output to the node's: LayerNorm, the gate and out_proj, then BatchNorm, the mix and GELU."""

import triton
import triton.language as tl

from weave_kernels.interface import NodeWeights
from weave_kernels.triton.functions import gelu, gelu_slope, silu, silu_slope
from weave_kernels.triton.node.shape import Shape, kernel
from weave_kernels.triton.norms import (
    batch_norm,
    batch_norm_back,
    layer_norm,
    layer_norm_back,
    layer_norm_sums,
    normalised,
    row_moments,
    track,
    write_tally,
)
from weave_kernels.triton.tiles import (
    BLOCK,
    block_from,
    own_term,
    read,
    read_vector,
    stored,
    tile_rows,
    times,
    times_back,
    write,
    write_sum,
    zeros,
)


@triton.jit
def _summed(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    scans, token, live = given
    y = read(scans, token, live, column, shape.scanned, shape.scans * shape.scanned)
    for k in tl.static_range(1, shape.scans):
        y += read(scans + k * shape.scanned, token, live, column, shape.scanned, shape.scans * shape.scanned)
    return y


@triton.jit
def _gate_input(
    entered: tl.tensor, in_bn: tl.tuple, token: tl.tensor, live: tl.tensor, column: tl.tensor, shape: Shape
) -> tl.tuple:
    """After BatchNorm, and before its gain and shift."""
    folded = batch_norm(in_bn, shape.scanned, column, shape.scanned, shape.in_bn_epsilon)
    x = read(entered + shape.scanned, token, live, column, shape.scanned, 2 * shape.scanned)
    return normalised(x, folded), (x - folded[0]) * folded[1]


@triton.jit
def _gated(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    scans, norm, entered, in_bn = given
    z, _ = _gate_input(entered, in_bn, scans[1], scans[2], column, shape)
    return layer_norm(_summed(scans, column, shape), norm, column, shape.scanned) * silu(z)


@kernel
def gate(
    scans: tl.tensor, entered: tl.tensor, w: NodeWeights, in_bn: tl.tuple, y: tl.tensor, projected: tl.tensor,
    tallies: tl.tensor, pixels: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Rows are tokens. `y` keeps the sum of the scans."""
    S: tl.constexpr = shape.scanned
    tile = tl.program_id(0)
    token, live = tile_rows(tile, 2 * pixels, shape)
    mean, inverse = row_moments(_summed, (scans, token, live), S, shape.out_norm_epsilon, shape)
    given = ((scans, token, live), (w.out_norm_gain, w.out_norm_shift, mean, inverse), entered, in_bn)
    for first in range(0, S, BLOCK):
        output = block_from(first)
        x = times(zeros(output, shape), _gated, given, (w.out_proj, S, S, S), output, shape)
        if y is not None:
            write(y, token, live, output, S, S, _summed((scans, token, live), output, shape))
        x = write(projected, token, live, output, S, S, x)
        if tallies is not None:
            count = tl.minimum(2 * pixels - tile * shape.rows, shape.rows)
            write_tally(tallies, tile, x, live, count, output, S, shape.out_bn_epsilon)


@triton.jit
def _rescaled(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    projected, out_bn, token, live = given
    x = read(projected, token, live, column, shape.scanned, shape.scanned)
    return normalised(x, batch_norm(out_bn, 0, column, shape.scanned, shape.out_bn_epsilon))


@triton.jit
def _passed(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    activated, spreads, gain, shift, token, live = given
    spread, S = spreads + 2 * token.to(tl.int64), shape.scanned
    norm = (gain + S, shift + S, tl.load(spread, live, 0.0), tl.load(spread + 1, live, 0.0))
    x = read(activated + S, token, live, column, shape.channels - shape.scanned, shape.channels)
    return layer_norm(x, norm, column, shape.channels - shape.scanned)


@kernel
def mix(
    activated: tl.tensor, spreads: tl.tensor, projected: tl.tensor, w: NodeWeights, in_bn: tl.tuple, out_bn: tl.tuple,
    out: tl.tensor, slope: tl.tensor, in_running: tl.tuple, out_running: tl.tuple, counted: tl.tensor,
    pixels: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """`slope` keeps GELU's. Also tracks the running statistics: as the last launch, only if all others have run."""
    C: tl.constexpr = shape.channels
    S: tl.constexpr = shape.scanned
    blocks = tl.cdiv(C, 2 * BLOCK)
    pixel, live = tile_rows(tl.program_id(0) // blocks, pixels, shape)
    output = block_from(tl.program_id(0) % blocks * (2 * BLOCK), 2 * BLOCK)
    mixed = zeros(output, shape)
    for half in range(2):
        token, weight = 2 * pixel + half, w.mix + half * C
        mixed = times(mixed, _rescaled, (projected, out_bn, token, live), (weight, C, S, 2 * C), output, shape)
        if C > S:
            given = (activated, spreads, w.norm_gain, w.norm_shift, token, live)
            mixed = times(mixed, _passed, given, (weight + S, C, C - S, 2 * C), output, shape)
    mixed += read_vector(w.mix_bias, output, C)
    write(out, pixel, live, output, C, C, gelu(mixed))
    if slope is not None:
        write(slope, pixel, live, output, C, C, gelu_slope(mixed))
    if len(in_running) > 0:  # noqa: SIM102
        if tl.program_id(0) == 0:
            track(in_running, in_bn, counted, 2 * S)
            track(out_running, out_bn, counted, S)


@triton.jit
def _dmixed(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    dout, slope, pixel, live = given
    d = read(dout, pixel, live, column, shape.channels, shape.channels)
    return d * read(slope, pixel, live, column, shape.channels, shape.channels)


@kernel
def mix_back(
    activated: tl.tensor, spreads: tl.tensor, projected: tl.tensor, w: NodeWeights, out_bn: tl.tuple, slope: tl.tensor,
    dout: tl.tensor, dnormed: tl.tensor, terms: NodeWeights, programs: tl.int32, pixels: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """`dnormed` gets the gradient of the mix's input. Axis 1 of the grid is a block of that, and axis 2 the half."""
    C: tl.constexpr = shape.channels
    S: tl.constexpr = shape.scanned
    half, beyond = tl.program_id(2), tl.program_id(1) - tl.cdiv(S, BLOCK)
    weight, term = w.mix + half * C, own_term(terms.mix, 2 * C * C) + half * C
    for tile in tl.range(tl.program_id(0), tl.cdiv(pixels, shape.rows), programs, disable_licm=True):
        pixel, live = tile_rows(tile, pixels, shape)
        token, given, again = 2 * pixel + half, (dout, slope, pixel, live), tile != tl.program_id(0)
        if beyond < 0:
            column = block_from(tl.program_id(1) * BLOCK)
            folded = batch_norm(out_bn, 0, column, S, shape.out_bn_epsilon)
            x = read(projected, token, live, column, S, S)
            d = times_back(
                zeros(column, shape), _dmixed, given, (weight, C, S, 2 * C), normalised(x, folded), column,
                (term, again, True), shape,
            )  # fmt: skip
            d = write(dnormed, token, live, column, S, C, d)
            write_sum(terms.out_bn_gain, 2 * tile + half, column, S, S, d * (x - folded[0]) * folded[1])
            write_sum(terms.out_bn_shift, 2 * tile + half, column, S, S, d)
        elif C > S:
            column = block_from(beyond * BLOCK)
            x = _passed((activated, spreads, w.norm_gain, w.norm_shift, token, live), column, shape)
            d = times_back(
                zeros(column, shape), _dmixed, given, (weight + S, C, C - S, 2 * C), x, column,
                (term + S, again, True), shape,
            )  # fmt: skip
            write(dnormed + S, token, live, column, C - S, C, d)
        share = (tl.cdiv(C - S, BLOCK) - 1 - beyond) * 2 + half
        if share * BLOCK < C:
            output = block_from(share * BLOCK)
            write_sum(terms.mix_bias, tile, output, C, C, _dmixed(given, output, shape))


@triton.jit
def _dprojected(given: tl.tuple, column: tl.tensor, shape: Shape) -> tl.tensor:
    dnormed, projected, out_bn, token, live = given[0]
    d = read(dnormed, token, live, column, shape.scanned, shape.channels)
    x = read(projected, token, live, column, shape.scanned, shape.scanned)
    folded = batch_norm(out_bn, 0, column, shape.scanned, shape.out_bn_epsilon)
    return batch_norm_back(d, x, live, folded, given[1], 0, column, shape.scanned)


@kernel
def gate_back(
    y: tl.tensor, entered: tl.tensor, projected: tl.tensor, w: NodeWeights, in_bn: tl.tuple, out_bn: tl.tuple,
    sums: tl.tuple, dnormed: tl.tensor, dy: tl.tensor, dgate: tl.tensor, terms: NodeWeights, programs: tl.int32,
    pixels: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Rows are tokens. `dgate` is the gradient after BatchNorm. `dy` first holds that of LayerNorm's output."""
    S: tl.constexpr = shape.scanned
    for tile in tl.range(tl.program_id(0), tl.cdiv(2 * pixels, shape.rows), programs, disable_licm=True):
        token, live = tile_rows(tile, 2 * pixels, shape)
        d_plane, y_plane = (dy, token, live, S, S), (y, token, live, S, S)
        mean, inverse = row_moments(stored, y_plane, S, shape.out_norm_epsilon, shape)
        norm, given = (
            (w.out_norm_gain, w.out_norm_shift, mean, inverse),
            ((dnormed, projected, out_bn, token, live), sums),
        )
        term = (own_term(terms.out_proj, S * S), tile != tl.program_id(0), True)
        for first in tl.range(0, S, BLOCK, disable_licm=True):
            column = block_from(first)
            normed = layer_norm(stored(y_plane, column, shape), norm, column, S)
            z, unit = _gate_input(entered, in_bn, token, live, column, shape)
            d = times_back(
                zeros(column, shape), _dprojected, given, (w.out_proj, S, S, S), normed * silu(z), column, term, shape
            )
            write(dy, token, live, column, S, S, d * silu(z))
            d = write(dgate, token, live, column, S, S, d * normed * silu_slope(z))
            write_sum(terms.in_bn_gain + S, tile, column, S, 2 * S, d * unit)
            write_sum(terms.in_bn_shift + S, tile, column, S, 2 * S, d)
        means = layer_norm_sums(d_plane, y_plane, norm, terms.out_norm_gain, terms.out_norm_shift, tile, shape)
        for first in tl.range(0, S, BLOCK, disable_licm=True):
            column = block_from(first)
            write(dy, token, live, column, S, S, layer_norm_back(d_plane, y_plane, norm, means, column, shape))
