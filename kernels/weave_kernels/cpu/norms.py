"""LayerNorm and BatchNorm on a tile of rows, forward and backward."""

import math
from typing import NamedTuple

from weave_kernels.cpu.launch import round_up
from weave_kernels.cpu.matrices import Matrix, add_to, blank, get, padded, put, row_dots, unpad
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, inline, load, splat, sqrt, subroutine


class LayerNorm(NamedTuple):
    gain: Matrix
    shift: Matrix
    real: Matrix  # 1 for a channel, 0 for padding.
    channels: int
    epsilon: float
    unit: Matrix  # The last rows, at mean 0 and variance 1.
    scales: Pointer  # Their inverse deviations.
    means: Pointer
    lanes: Pointer
    sums: Matrix  # The gradients of the gain and of the shift.


@subroutine
def layer_norm(arena: Pointer, gain: Pointer, shift: Pointer, channels: int, epsilon: float, rows: int) -> LayerNorm:
    real, rows = blank(arena, 1, channels), round_up(rows, LANES)
    for channel in range(channels):
        real.data[channel] = 1.0
    return LayerNorm(
        padded(arena, gain, 1, channels), padded(arena, shift, 1, channels), real, channels, epsilon,
        blank(arena, rows, channels), zeros(arena, rows), zeros(arena, rows), zeros(arena, rows * LANES),
        blank(arena, 2, channels),
    )  # fmt: skip


@inline
def _row_means(means: Pointer, x: Matrix, y: Matrix, rows: int, norm: LayerNorm) -> None:
    row_dots(means, x, y, rows, norm.channels, 1 / norm.channels, norm.lanes)


@subroutine
def normalise(out: Matrix, x: Matrix, rows: int, norm: LayerNorm) -> None:
    _row_means(norm.means, x, Matrix(norm.real.data, 0), rows, norm)
    for column in range(0, norm.channels, LANES):
        real = get(norm.real, 0, column)
        for row in range(rows):
            put(norm.unit, row, column, get(x, row, column) - norm.means[row] * real)
    _row_means(norm.scales, norm.unit, norm.unit, rows, norm)
    for row in range(0, rows, LANES):
        norm.scales[row] = 1.0 / sqrt(load(norm.scales, row) + norm.epsilon)
    for column in range(0, norm.channels, LANES):
        gain, shift = get(norm.gain, 0, column), get(norm.shift, 0, column)
        for row in range(rows):
            unit = get(norm.unit, row, column) * norm.scales[row]
            put(norm.unit, row, column, unit)
            put(out, row, column, unit * gain + shift)


@subroutine
def normalise_back(d: Matrix, rows: int, norm: LayerNorm) -> None:
    """Turns the gradient of the last `normalise`'s output into that of its input, in place."""
    for column in range(0, norm.channels, LANES):
        gain, dgain, dshift = get(norm.gain, 0, column), splat(0.0), splat(0.0)
        for row in range(rows):
            dout = get(d, row, column)
            dgain, dshift = dgain + dout * get(norm.unit, row, column), dshift + dout
            put(d, row, column, dout * gain * norm.scales[row])
        add_to(norm.sums, 0, column, dgain)
        add_to(norm.sums, 1, column, dshift)
    for direction in (Matrix(norm.real.data, 0), norm.unit):
        _row_means(norm.means, d, direction, rows, norm)
        for column in range(0, norm.channels, LANES):
            for row in range(rows):
                put(d, row, column, get(d, row, column) - norm.means[row] * get(direction, row, column))


class BatchNorm(NamedTuple):
    """out = (x - mean) * scale + shift, folded anew at every call so that it cannot go stale."""

    mean: Matrix
    scale: Matrix
    shift: Matrix
    inverse_deviation: Matrix
    channels: int
    sums: Matrix  # The gradients of the gain and of the shift.


@subroutine
def batch_norm(
    arena: Pointer, gain: Pointer, shift: Pointer, mean: Pointer, variance: Pointer, channels: int, epsilon: float
) -> BatchNorm:
    scale, inverse = padded(arena, gain, 1, channels), blank(arena, 1, channels)
    for channel in range(channels):
        inverse.data[channel] = 1.0 / math.sqrt(variance[channel] + epsilon)
        scale.data[channel] *= inverse.data[channel]
    return BatchNorm(
        padded(arena, mean, 1, channels),
        scale,
        padded(arena, shift, 1, channels),
        inverse,
        channels,
        blank(arena, 2, channels),
    )


@subroutine
def rescale(out: Matrix, x: Matrix, rows: int, norm: BatchNorm) -> None:
    for column in range(0, norm.channels, LANES):
        mean, scale, shift = get(norm.mean, 0, column), get(norm.scale, 0, column), get(norm.shift, 0, column)
        for row in range(rows):
            put(out, row, column, (get(x, row, column) - mean) * scale + shift)


@subroutine
def add_rescale_sums(dout: Matrix, x: Matrix, rows: int, norm: BatchNorm) -> None:
    for column in range(0, norm.channels, LANES):
        mean, dgain, dshift = get(norm.mean, 0, column), splat(0.0), splat(0.0)
        for row in range(rows):
            d = get(dout, row, column)
            dgain, dshift = dgain + d * (get(x, row, column) - mean), dshift + d
        add_to(norm.sums, 0, column, dgain * get(norm.inverse_deviation, 0, column))
        add_to(norm.sums, 1, column, dshift)


@subroutine
def rescale_back(dx: Matrix, dout: Matrix, x: Matrix, rows: int, norm: BatchNorm, share: float) -> None:
    """`norm.sums` must cover the whole batch. `share` is one row's weight in the moments: 0 for running ones."""
    for column in range(0, norm.channels, LANES):
        mean, scale = get(norm.mean, 0, column), get(norm.scale, 0, column)
        slope = get(norm.sums, 0, column) * get(norm.inverse_deviation, 0, column) * share
        offset = get(norm.sums, 1, column) * share
        for row in range(rows):
            put(dx, row, column, (get(dout, row, column) - offset - (get(x, row, column) - mean) * slope) * scale)


@subroutine
def store_sums(dgain: Pointer, dshift: Pointer, sums: Matrix, channels: int) -> None:
    unpad(dgain, sums, 1, channels)
    unpad(dshift, Matrix(sums.data + sums.pitch, 0), 1, channels)


@subroutine
def gather_sums(norm: BatchNorm, dgain: Pointer, dshift: Pointer, workers: int, stride: int) -> None:
    """Adds up what each worker of an earlier kernel left with `store_sums`."""
    for worker in range(workers):
        for channel in range(norm.channels):
            norm.sums.data[channel] += dgain[worker * stride + channel]
            norm.sums.data[norm.sums.pitch + channel] += dshift[worker * stride + channel]
