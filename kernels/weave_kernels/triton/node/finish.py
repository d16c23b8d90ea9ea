"""From the scan's output to the node's: LayerNorm, the gate and out_proj, then BatchNorm, the mix and GELU."""

import triton
import triton.language as tl

from weave_kernels.triton.functions import gelu, silu, silu_slope
from weave_kernels.triton.node.tiles import (
    BLOCK,
    Shape,
    batch_norm,
    kernel,
    read,
    standardise,
    standardise_back,
    tile_rows,
    times,
    write,
    write_sum,
)


@triton.jit
def _gate_inputs(
    y: tl.tensor,
    entered: tl.tensor,
    in_bn: tl.tuple,
    gain: tl.tensor,
    shift: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    shape: Shape,
) -> tl.tuple:
    column = tl.arange(0, shape.padded_scanned)[None, :]
    unit, scale = standardise(y, column, shape.scanned, shape.out_norm_epsilon)
    normed = unit * read(gain, 0, True, column, shape.scanned) + read(shift, 0, True, column, shape.scanned)
    z_mean, z_scale, z_shift = batch_norm(in_bn, shape.scanned + column, column < shape.scanned, shape.in_bn_epsilon)
    return unit, scale, normed, (read(entered, 2 * token + 1, live, column, shape.scanned) - z_mean) * z_scale + z_shift


@kernel
def finish(
    scans: tl.tensor, entered: tl.tensor, passed: tl.tensor, in_bn: tl.tuple, gain: tl.tensor, shift: tl.tensor,
    out_proj: tl.tensor, out_bn: tl.tuple, mix: tl.tensor, mix_bias: tl.tensor, out: tl.tensor,
    kept_y: tl.tensor, kept_projected: tl.tensor, kept_mixed: tl.tensor,
    batch: tl.int32, height: tl.int32, width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """With the batch's own moments this is two launches: up to out_proj, without `out`; then on, without `scans`."""
    pixel, live = tile_rows(batch, height, width, shape)
    column, output = tl.arange(0, shape.padded_scanned)[None, :], tl.arange(0, shape.padded_channels)[None, :]
    mixed = tl.zeros((shape.rows, shape.padded_channels), tl.float32) + read(mix_bias, 0, True, output, shape.channels)
    for half in tl.range(2, num_stages=1):
        token, weight = 2 * pixel + half, mix + half * shape.channels
        if scans is not None:
            y = read(scans, token * shape.scans, live, column, shape.scanned)
            for k in tl.static_range(1, shape.scans):
                y += read(scans, token * shape.scans + k, live, column, shape.scanned)
            if kept_y is not None:
                write(kept_y, token, live, column, shape.scanned, y)
            _, _, normed, z = _gate_inputs(y, entered, in_bn, gain, shift, token, live, shape)
            gated = normed * silu(z)
        for first in tl.range(0, shape.scanned, BLOCK, num_stages=1):
            block = first + tl.arange(0, BLOCK)[None, :]
            if scans is not None:
                projected = times(gated, out_proj, shape.scanned, shape.scanned, block, shape.scanned, shape)
                if kept_projected is not None:
                    write(kept_projected, token, live, block, shape.scanned, projected)
            else:
                projected = read(kept_projected, token, live, block, shape.scanned)
            if out is not None:
                mean, scale, offset = batch_norm(out_bn, block, block < shape.scanned, shape.out_bn_epsilon)
                rescaled = (projected - mean) * scale + offset
                mixed += times(
                    rescaled, weight + first, 2 * shape.channels, shape.scanned - first, output, shape.channels, shape
                )
        if out is not None:
            for start in tl.range(shape.scanned, shape.channels, BLOCK, num_stages=1):
                part = read(
                    passed,
                    token,
                    live,
                    start - shape.scanned + tl.arange(0, BLOCK)[None, :],
                    shape.channels - shape.scanned,
                )
                mixed += times(
                    part, weight + start, 2 * shape.channels, shape.channels - start, output, shape.channels, shape
                )
    if out is not None:
        if kept_mixed is not None:
            write(kept_mixed, pixel, live, output, shape.channels, mixed)
        write(out, pixel, live, output, shape.channels, gelu(mixed))


@kernel
def gate_back(
    y: tl.tensor, entered: tl.tensor, in_bn: tl.tuple, gain: tl.tensor, shift: tl.tensor, dgated: tl.tensor,
    gated: tl.tensor, dy: tl.tensor, dentered: tl.tensor, terms: tl.tensor,
    batch: tl.int32, height: tl.int32, width: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    """Rows are tokens. Fills the second half of `dentered`, and recomputes `gated`. `terms`: the gain and shift."""
    token, live = tile_rows(batch, height, width, shape)
    column = tl.arange(0, shape.padded_scanned)[None, :]
    unit, scale, normed, z = _gate_inputs(
        read(y, token, live, column, shape.scanned), entered, in_bn, gain, shift, token, live, shape
    )
    d, gate = read(dgated, token, live, column, shape.scanned), silu(z)
    write(gated, token, live, column, shape.scanned, normed * gate)
    write(dentered, 2 * token + 1, live, column, shape.scanned, d * normed * silu_slope(z))
    write_sum(terms, 0, 2, column, shape.scanned, d * gate * unit)
    write_sum(terms, 1, 2, column, shape.scanned, d * gate)
    dsum = standardise_back(d * gate * read(gain, 0, True, column, shape.scanned), unit, scale, shape.scanned)
    for k in tl.static_range(shape.scans):
        write(dy, token * shape.scans + k, live, column, shape.scanned, dsum)
