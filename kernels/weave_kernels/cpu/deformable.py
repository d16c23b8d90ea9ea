"""A whole DCNv3 layer. One launch makes the values and the depthwise conv's output; a second does all the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from weave_kernels.cpu.arguments import packed
from weave_kernels.cpu.depthwise import (
    SEGMENT,
    add_tap_sums,
    blank_window,
    convolve,
    count_segments,
    mirrored,
    read_window,
    segment,
)
from weave_kernels.cpu.functions import gelu, gelu_slope
from weave_kernels.cpu.launch import Share, ceil_div, kernel
from weave_kernels.cpu.matrices import (
    Matrix,
    add_column_sums,
    add_to,
    below,
    blank,
    copy_rows,
    get,
    lay_out,
    put,
    right_of,
    transposed,
    unpad,
)
from weave_kernels.cpu.memory import blank_terms, floats, prefer_huge_pages
from weave_kernels.cpu.norms import LayerNorm, layer_norm, normalise, normalise_back, store_sums
from weave_kernels.cpu.products import (
    add_outer_products,
    multiply,
)
from weave_kernels.cpu.sampling import (
    BORDER,
    TILE,
    Sampler,
    bordered_size,
    gather,
    gather_back,
    locate,
    move_to,
    new_sampler,
    place_of,
)
from weave_kernels.cpu.simd import LANES, Pointer, inline, splat, subroutine
from weave_kernels.cpu.tiles import clear, transpose
from weave_kernels.interface import GROUP_WIDTH, POINTS, DeformableWeights, DeformInputs

MOST_BANDS = 8  # Each takes a map's worth of memory.


class Layer(NamedTuple):
    height: int
    width: int
    channels: int
    out_channels: int
    epsilon: float
    weights: DeformableWeights
    x: Matrix
    values: Matrix  # With a border.
    conv: Matrix


class Gradients(NamedTuple):
    bands: int  # Of each image. Each has its own `values`, so that no two workers add to one place.
    values: Matrix
    conv: Matrix
    weights: DeformableWeights  # The first worker's terms.
    stride: int  # To the next worker's.


@inline
def _image(bordered: Matrix, layer: Layer, index: int) -> Matrix:
    return below(bordered, index * bordered_size(layer.height, layer.width))


@kernel
def prepare(share: Share, layer: Layer) -> None:
    arena, weights, height, width, channels = share.arena, layer.weights, layer.height, layer.width, layer.channels
    window, taps = blank_window(arena, channels), transposed(arena, weights.conv, channels, 9)
    input_proj = transposed(arena, weights.input_proj, channels, channels)
    for item in range(share.first, share.stop):
        at = segment(item, height, width)
        read_window(window, layer.x, at)
        convolve(below(layer.conv, at.first), window, taps, Matrix(weights.conv_bias, 0), at.tokens)
        values, place = _image(layer.values, layer, at.first // (height * width)), place_of(width, at.y, at.x)
        bias = Matrix(weights.input_bias, 0)
        multiply(below(values, place), bias, below(layer.x, at.first), input_proj, at.tokens, channels)
        if at.x == 0:
            start = place - BORDER if at.y else 0
            clear(below(values, start).data, (place - start) * channels)
        if at.y == height - 1 and at.x + at.tokens == width:
            clear(below(values, place + at.tokens).data, (bordered_size(height, width) - place - at.tokens) * channels)


class _Tile(NamedTuple):
    norm: LayerNorm
    normed: Matrix
    query: Matrix
    by_channel: Matrix  # The query, with a pixel in each lane.
    controls: Matrix  # The same way: all offsets, then all logits.
    biases: Matrix
    offsets: int  # How many rows they have.
    sampler: Sampler
    sampled: Matrix


@subroutine
def _new_tile(arena: Pointer, layer: Layer) -> _Tile:
    weights, channels, points = layer.weights, layer.channels, layer.channels // GROUP_WIDTH * POINTS
    biases = blank(arena, 3 * points, TILE)
    for row in range(3 * points):
        bias = weights.offset_bias[row] if row < 2 * points else weights.mask_bias[row - 2 * points]
        for lane in range(0, TILE, LANES):
            put(biases, row, lane, splat(bias))
    return _Tile(
        layer_norm(arena, weights.norm_gain, weights.norm_shift, channels, layer.epsilon, TILE),
        blank(arena, TILE, channels), blank(arena, TILE, channels), blank(arena, channels, TILE),
        blank(arena, 3 * points, TILE), biases, 2 * points,
        new_sampler(arena, layer.height, layer.width, channels), blank(arena, TILE, channels),
    )  # fmt: skip


@inline
def _control_weights(tile: _Tile, layer: Layer) -> tuple[tuple[Matrix, int, int], ...]:
    """Each with its first row in `controls`, and how many it has."""
    offset, mask = Matrix(layer.weights.offset, layer.channels), Matrix(layer.weights.mask, layer.channels)
    return (offset, 0, tile.offsets), (mask, tile.offsets, tile.offsets // 2)


@subroutine
def _find_controls(tile: _Tile, layer: Layer, image: int, index: int) -> tuple[int, int]:
    """For an image's tile. Gives its first pixel, counted through the batch, and how many it has."""
    pixels, channels = layer.height * layer.width, layer.channels
    first, count = image * pixels + index * TILE, min(TILE, pixels - index * TILE)
    normalise(tile.normed, below(layer.conv, first), count, tile.norm)
    for here in range(0, count * channels, LANES):
        put(tile.query, 0, here, gelu(get(tile.normed, 0, here)))
    transpose(tile.by_channel.data, TILE, tile.query.data, channels, TILE, channels)
    for weight, start, rows in _control_weights(tile, layer):
        multiply(below(tile.controls, start), below(tile.biases, start), weight, tile.by_channel, rows, channels)
    move_to(tile.sampler, index * TILE)
    return first, count


@inline
def _of_group(controls: Matrix, tile: _Tile, channel: int) -> tuple[Pointer, Pointer]:
    """The offsets and the logits of the group that starts at a channel."""
    point = channel // GROUP_WIDTH * POINTS
    return below(controls, 2 * point).data, below(controls, tile.offsets + point).data


@inline
def _sample_group(tile: _Tile, values: Pointer, channel: int, count: int) -> None:
    locate(tile.sampler, *_of_group(tile.controls, tile, channel))
    gather(right_of(tile.sampled, channel), tile.sampler, values + channel, count)


@kernel
def deform(share: Share, layer: Layer, out: Matrix) -> None:
    """An item is a tile."""
    tile, channels = _new_tile(share.arena, layer), layer.channels
    output_proj = transposed(share.arena, layer.weights.output_proj, layer.out_channels, channels)
    for item in range(share.first, share.stop):
        image, index = divmod(item, ceil_div(layer.height * layer.width, TILE))
        first, count = _find_controls(tile, layer, image, index)
        values = _image(layer.values, layer, image).data
        for channel in range(0, channels, GROUP_WIDTH):
            _sample_group(tile, values, channel, count)
        multiply(below(out, first), Matrix(layer.weights.output_bias, 0), tile.sampled, output_proj, count, channels)


@kernel
def deform_back(share: Share, layer: Layer, dout: Matrix, d: Gradients) -> None:
    """An item is a band of an image."""
    arena, channels, mine, of = share.arena, layer.channels, share.worker * d.stride, d.weights
    tile, tiles = _new_tile(arena, layer), ceil_div(layer.height * layer.width, TILE)
    controls = tile.offsets // 2 * 3
    dsampled, dcontrols, nothing = blank(arena, TILE, channels), blank(arena, controls, TILE), blank(arena, 1, channels)
    dcontrol_weights, dbiases = blank(arena, controls, channels), blank(arena, controls, 1)
    output_proj, ones = Matrix(layer.weights.output_proj, channels), blank(arena, TILE, 1)
    for pixel in range(TILE):
        put(ones, pixel, 0, splat(1.0))
    for item in range(share.first, share.stop):
        image, band = divmod(item, d.bands)
        values, dvalues = _image(layer.values, layer, image).data, _image(d.values, layer, item).data
        clear(dvalues, bordered_size(layer.height, layer.width) * channels)
        for index in range(band * tiles // d.bands, (band + 1) * tiles // d.bands):
            first, count = _find_controls(tile, layer, image, index)
            given, dquery = below(dout, first), below(d.conv, first)
            multiply(dsampled, Matrix(nothing.data, 0), given, output_proj, count, layer.out_channels)
            for channel in range(0, channels, GROUP_WIDTH):
                _sample_group(tile, values, channel, count)
                (doffsets, dlogits), dgroup = _of_group(dcontrols, tile, channel), right_of(dsampled, channel)
                gather_back(doffsets, dlogits, dvalues + channel, tile.sampler, values + channel, dgroup, count)
            add_outer_products(Matrix(of.output_proj + mine, channels), given, tile.sampled, count, layer.out_channels)
            add_column_sums(Matrix(of.output_bias + mine, 0), given, count, layer.out_channels)
            multiply(dcontrol_weights, dcontrol_weights, dcontrols, tile.query, controls, count)
            multiply(dbiases, dbiases, dcontrols, ones, controls, count)
            clear(dquery.data, count * channels)
            for weight, start, rows in _control_weights(tile, layer):
                add_outer_products(dquery, below(dcontrols, start), weight, rows, count)
            for here in range(0, count * channels, LANES):
                put(dquery, 0, here, get(dquery, 0, here) * gelu_slope(get(tile.normed, 0, here)))
            normalise_back(dquery, count, tile.norm)
    unpad(of.offset + mine, dcontrol_weights, tile.offsets, channels)
    unpad(of.mask + mine, below(dcontrol_weights, tile.offsets), tile.offsets // 2, channels)
    unpad(of.offset_bias + mine, dbiases, tile.offsets, 1)
    unpad(of.mask_bias + mine, below(dbiases, tile.offsets), tile.offsets // 2, 1)
    store_sums(of.norm_gain + mine, of.norm_shift + mine, tile.norm.sums, channels)


@kernel
def prepare_back(share: Share, layer: Layer, dx: Matrix, d: Gradients) -> None:
    arena, channels, mine, of = share.arena, layer.channels, share.worker * d.stride, d.weights
    window, taps = blank_window(arena, channels), mirrored(transposed(arena, layer.weights.conv, channels, 9))
    dvalues, dtaps, nothing = blank(arena, SEGMENT, channels), blank(arena, 9, channels), blank(arena, 1, channels)
    for item in range(share.first, share.stop):
        at = segment(item, layer.height, layer.width)
        x, own, image = below(layer.x, at.first), below(dx, at.first), at.first // (layer.height * layer.width)
        bands = below(_image(d.values, layer, image * d.bands), place_of(layer.width, at.y, at.x))
        copy_rows(dvalues, bands, at.tokens, channels)
        for band in range(1, d.bands):
            for here in range(0, at.tokens * channels, LANES):
                add_to(dvalues, 0, here, get(_image(bands, layer, band), 0, here))
        read_window(window, d.conv, at)
        convolve(own, window, taps, nothing, at.tokens)
        multiply(own, own, dvalues, Matrix(layer.weights.input_proj, channels), at.tokens, channels)
        add_tap_sums(dtaps, x, window, at.tokens)
        add_outer_products(Matrix(of.input_proj + mine, channels), dvalues, x, at.tokens, channels)
        add_column_sums(Matrix(of.input_bias + mine, 0), dvalues, at.tokens, channels)
        add_column_sums(Matrix(of.conv_bias + mine, 0), below(d.conv, at.first), at.tokens, channels)
    transpose(of.conv + mine, 9, dtaps.data, channels, 9, channels)


def _prepared(inputs: DeformInputs, bands: int = 0) -> tuple[Layer, dict[str, Matrix]]:
    """With `bands`, there is also room for the gradients of the layer's values and of its conv."""
    (batch, height, width, channels), weights = inputs.x.shape, DeformableWeights(*floats(inputs.weights))
    bordered, pixels = batch * bordered_size(height, width), batch * height * width
    rows = {"values": bordered, "conv": pixels, "dvalues": bands * bordered, "dconv": pixels if bands else 0}
    work = lay_out({name: (count, channels) for name, count in rows.items()})
    x = _rows(inputs.x.float())
    layer = packed(Layer(height, width, *inputs.sizes, inputs.epsilon, weights, x, work["values"], work["conv"]))
    prepare(count_segments(batch, height, width), layer)
    return layer, work


def _rows(x: Tensor) -> Matrix:
    return Matrix(x, x.shape[3])


def deform_forward(inputs: DeformInputs, out: Tensor) -> None:
    (batch, height, width, _), (layer, _) = out.shape, _prepared(inputs)
    prefer_huge_pages(out)
    deform(batch * ceil_div(height * width, TILE), layer, _rows(out))


def deform_backward(inputs: DeformInputs, dout: Tensor, gradients: Sequence[Tensor]) -> None:
    (batch, height, width, _), workers, (dx, dweights) = dout.shape, torch.get_num_threads(), gradients
    bands = min(ceil_div(workers, batch), MOST_BANDS)
    (layer, work), (terms, places) = _prepared(inputs, bands), blank_terms(inputs.weights, workers)
    d = packed(Gradients(bands, work["dvalues"], work["dconv"], DeformableWeights._make(places), terms.shape[1]))
    prefer_huge_pages(dx)
    deform_back(batch * bands, layer, _rows(dout.contiguous()), d)
    prepare_back(count_segments(batch, height, width), layer, _rows(dx), d)
    torch.sum(terms, 0, out=dweights)
