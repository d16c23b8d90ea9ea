"""A fused WMF2 node on the CPU: `entry`, the scan, `context` and `conv`."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from weave_kernels.cpu.arguments import packed
from weave_kernels.cpu.depthwise import count_segments
from weave_kernels.cpu.levels import Levels, gradients_of_maps
from weave_kernels.cpu.maps import Map
from weave_kernels.cpu.matrices import NOWHERE, lay_out
from weave_kernels.cpu.memory import blank_terms
from weave_kernels.cpu.moments import blank_tallies, settle
from weave_kernels.cpu.plans import planned, prepared
from weave_kernels.cpu.simd import LANES
from weave_kernels.cpu.stretches import launches
from weave_kernels.cpu.weave2 import context, conv, entry, scan
from weave_kernels.cpu.weave2.description import Node, Planes, Terms
from weave_kernels.interface import Weave2Inputs, Weave2Moments, Weave2Weights, ceil_div, weave2_planes

_plane_shapes = lru_cache(weave2_planes)


class _Call:
    """What the forward and the backward pass have in common."""

    def __init__(self, inputs: Weave2Inputs, moments: Tensor) -> None:
        (batch, _, height, width), sizes = inputs.own.shape, inputs.sizes
        self.sizes, self.shapes = sizes, _plane_shapes(sizes, batch, height, width, LANES)
        self.own, self.neighbour = Map.of(inputs.own), Map.of(inputs.neighbour)
        self.levels = Levels.of(inputs)
        self.moments = Weave2Moments(*(moments if inputs.measures else inputs.running))
        self.node = packed(Node(
            self.levels, sizes.heads, sizes.head_width, sizes.states, sizes.scanned, sizes.projected - sizes.heads,
            inputs.weights, self.moments, inputs.norm_epsilon, inputs.bn_epsilon,
        ))  # fmt: skip
        rows, columns = ceil_div(height, 2), ceil_div(width, 2)
        self.cell_segments, self.segments = count_segments(batch, rows, columns), count_segments(batch, height, width)
        self.scans, self.tokens_per_image = 2 * batch * sizes.heads, 2 * rows * columns


@planned
def weave2_forward(inputs: Weave2Inputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    call = _Call(inputs, moments)
    node, shapes = call.node, call.shapes
    if inputs.kept:
        work = lay_out(shapes, kept) | lay_out({"rectified": shapes["summed"]})
    else:
        work = lay_out(
            {name: shapes[name] for name in ("activated", "scans", "summed")} | {"rectified": shapes["summed"]}
        )
    planes, rectified = packed(Planes(*[work.get(name, NOWHERE) for name in Planes._fields])), work["rectified"]
    entry.enter(call.cell_segments, node, planes, call.own, call.neighbour)
    for items, stretches in launches(call.scans, call.tokens_per_image, call.sizes.states * call.sizes.head_width):
        scan.forward(items, node, planes, call.tokens_per_image, stretches)
    context.add_context(call.cell_segments, node, planes, rectified)
    if inputs.measures:
        tallies = blank_tallies(workers := torch.get_num_threads(), rectified.pitch)
        conv.finish(call.segments, node, planes, rectified, tallies, Map.of(out))
        settle(1, tallies, workers, call.sizes.channels, *call.moments)
    conv.finish(call.segments, node, planes, NOWHERE if inputs.measures else rectified, NOWHERE, Map.of(out))


def weave2_backward(
    inputs: Weave2Inputs, moments: Tensor, kept: Tensor, dout: Tensor, gradients: Sequence[Tensor]
) -> None:
    call, (down, dneighbour, dweights) = _Call(prepared(inputs), moments), gradients
    node, shapes, sizes, planes = call.node, call.shapes, call.sizes, packed(Planes(**lay_out(call.shapes, kept)))
    (pixels, _), (tokens, _), workers = shapes["summed"], shapes["scans"], torch.get_num_threads()
    dconvolved, dsummed, dactivated, *of_scans = lay_out({
        "dconvolved": shapes["summed"], "dsummed": shapes["summed"], "dactivated": shapes["projected"],
        "du": shapes["scans"], "dBC": (tokens, 4 * sizes.heads * sizes.states), "ddt": (2 * sizes.heads, tokens),
    }).values()  # fmt: skip
    rows, places = blank_terms(inputs.weights, workers)
    terms, scans = packed(Terms(Weave2Weights._make(places), rows.shape[1], workers)), scan.ScanGradients(*of_scans)
    given = Map.of(dout.contiguous(memory_format=torch.channels_last))

    conv.sum_for_norm(call.segments, node, planes, given, terms)
    conv.mix_back(call.segments, node, planes, given, 1 / pixels if inputs.measures else 0.0, dconvolved, terms)
    conv.convolve_back(call.segments, node, planes, given, dconvolved, dsummed, terms)
    context.context_back(call.cell_segments, node, planes, dsummed, dactivated, terms)
    scan.backward(call.scans, node, planes, call.tokens_per_image, dactivated, scans)
    with gradients_of_maps(call.levels, call.neighbour, down, dneighbour, dconvolved.data) as written:
        maps = call.own, call.neighbour
        entry.enter_back(call.cell_segments, node, planes, *maps, dsummed, dactivated, scans, *written, terms)
    torch.sum(rows, 0, out=dweights)
