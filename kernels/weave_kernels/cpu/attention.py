"""ReLU(x + CBAM(x)) at inference, in three passes over the map. An item is a row of an image."""

from typing import NamedTuple

from torch import Tensor

from weave_kernels.cpu.arguments import packed
from weave_kernels.cpu.functions import sigmoid
from weave_kernels.cpu.launch import Share, kernel, round_up
from weave_kernels.cpu.matrices import Matrix, below, get, lay_out, put
from weave_kernels.cpu.memory import floats, prefer_huge_pages
from weave_kernels.cpu.norms import batch_norm
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.simd import LANES, Pointer, load, row_maxima, row_sums, splat, subroutine
from weave_kernels.cpu.tiles import clear, copy
from weave_kernels.interface import GATE_SIZE, AttendInputs, AttentionWeights

_REACH = GATE_SIZE // 2


class Layer(NamedTuple):
    height: int
    width: int
    channels: int
    hidden: int
    epsilon: float
    weights: AttentionWeights
    x: Matrix
    pooled: Matrix  # For each row: the channels' sums, then their maxima.
    summary: Matrix  # For each row: the gated pixels' maxima, then their means, with a vector of zeros on each side.
    gates: Matrix  # For each image: its channel gate.


@kernel
def pool(share: Share, layer: Layer) -> None:
    for row in range(share.first, share.stop):
        x = below(layer.x, row * layer.width)
        for column in range(0, layer.channels, LANES):
            total = highest = get(x, 0, column)
            for pixel in range(1, layer.width):
                total, highest = total + get(x, pixel, column), max(highest, get(x, pixel, column))
            put(layer.pooled, 2 * row, column, total)
            put(layer.pooled, 2 * row + 1, column, highest)


@subroutine
def _find_channel_gate(gate: Pointer, layer: Layer, image: int) -> None:
    """`gate` has room for three sets of channels."""
    weights, channels, pooled = layer.weights, layer.channels, below(layer.pooled, 2 * image * layer.height)
    for column in range(0, channels, LANES):
        total, highest = get(pooled, 0, column), get(pooled, 1, column)
        for row in range(2, 2 * layer.height, 2):
            total, highest = total + get(pooled, row, column), max(highest, get(pooled, row + 1, column))
        gate[channels + column], gate[2 * channels + column] = total / (layer.height * layer.width), highest
        gate[column] = 2 * load(weights.second_bias, column)
    for unit in range(layer.hidden):
        from_mean = from_highest = weights.first_bias[unit]
        for channel in range(channels):
            weight = weights.first[unit * channels + channel]
            from_mean += weight * gate[channels + channel]
            from_highest += weight * gate[2 * channels + channel]
        both = (from_mean + abs(from_mean) + from_highest + abs(from_highest)) / 2  # ReLUs that keep a NaN
        for channel in range(channels):
            gate[channel] += weights.second[channel * layer.hidden + unit] * both
    for column in range(0, channels, LANES):
        gate[column] = sigmoid(load(gate, column))


@kernel
def summarise(share: Share, layer: Layer) -> None:
    gate, sums, maxima = (
        zeros(share.arena, 3 * layer.channels),
        zeros(share.arena, LANES**2),
        zeros(share.arena, LANES**2),
    )
    for row in range(share.first, share.stop):
        image, y = divmod(row, layer.height)
        if row == share.first or y == 0:
            _find_channel_gate(gate, layer, image)
        if y == 0:
            copy(below(layer.gates, image).data, gate, layer.channels)
        x, summary = below(layer.x, row * layer.width), below(layer.summary, 2 * row)
        clear(summary.data, 2 * summary.pitch)
        for first in range(0, layer.width, LANES):
            for pixel in range(LANES):
                total = highest = splat(0.0)
                if first + pixel < layer.width:
                    total = highest = get(x, first + pixel, 0) * load(gate, 0)
                    for column in range(LANES, layer.channels, LANES):
                        gated = get(x, first + pixel, column) * load(gate, column)
                        total, highest = total + gated, max(highest, gated)
                sums[pixel * LANES], maxima[pixel * LANES] = total, highest
            put(summary, 0, LANES + first, row_maxima(maxima))
            put(summary, 1, LANES + first, row_sums(sums) / layer.channels)


@kernel
def attend(share: Share, layer: Layer, out: Matrix) -> None:
    weights, spatial = layer.weights, zeros(share.arena, layer.summary.pitch)
    norm = batch_norm(
        share.arena, weights.norm_gain, weights.norm_shift, weights.mean, weights.variance, 1, layer.epsilon
    )
    for row in range(share.first, share.stop):
        image, y = divmod(row, layer.height)
        x, gate = below(layer.x, row * layer.width), below(layer.gates, image).data
        for first in range(0, layer.width, LANES):
            total = splat(0.0)
            for line in range(max(-_REACH, -y), min(_REACH + 1, layer.height - y)):
                for kind in range(2):
                    taps, part = weights.conv + (kind * GATE_SIZE + line + _REACH) * GATE_SIZE, splat(0.0)
                    for tap in range(GATE_SIZE):
                        part += taps[tap] * get(layer.summary, 2 * (row + line) + kind, LANES + first + tap - _REACH)
                    total += part
            spatial[first] = sigmoid((total - norm.mean.data[0]) * norm.scale.data[0] + norm.shift.data[0])
        for pixel in range(layer.width):
            for column in range(0, layer.channels, LANES):
                value = get(x, pixel, column)
                put(
                    out,
                    row * layer.width + pixel,
                    column,
                    max(value + value * load(gate, column) * spatial[pixel], 0.0),
                )


def attend_forward(inputs: AttendInputs, out: Tensor) -> None:
    (batch, height, width, channels), weights = out.shape, AttentionWeights(*floats(inputs.weights))
    rows, x = batch * height, Matrix(inputs.x.float(), channels)
    summary = (2 * rows, round_up(width, LANES) + 2 * LANES)
    work = lay_out({"pooled": (2 * rows, channels), "summary": summary, "gates": (batch, channels)})
    layer = packed(Layer(height, width, channels, inputs.sizes.hidden, inputs.epsilon, weights, x, **work))
    prefer_huge_pages(out)
    pool(rows, layer)
    summarise(rows, layer)
    attend(rows, layer, Matrix(out, channels))
