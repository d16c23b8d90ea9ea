"""A fused WMF node on the CPU: `entry`, `projection`, the scan and `finish`, each on tiles that stay in cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from weave_kernels.cpu import scan
from weave_kernels.cpu.arguments import packed
from weave_kernels.cpu.levels import gradients_of_maps
from weave_kernels.cpu.maps import Map, from_pixel
from weave_kernels.cpu.matrices import right_of
from weave_kernels.cpu.memory import blank_terms, empty
from weave_kernels.cpu.moments import settle
from weave_kernels.cpu.node import entry, finish, projection
from weave_kernels.cpu.node.call import Call, Images
from weave_kernels.cpu.node.description import Partials
from weave_kernels.cpu.plans import planned, prepared
from weave_kernels.interface import NodeInputs, NodeWeights


@planned
def node_forward(inputs: NodeInputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    call, keeps = Call(inputs, moments, kept), kept.numel() > 0
    node, layout, batch = call.node, call.layout, call.batch
    entry.enter(batch.tiles, batch.node, batch.kept, call.own, call.neighbour)
    if inputs.measures:
        settle(2, node.tallies, call.workers, node.scanned, node.moments.in_mean, node.moments.in_variance)
    y = layout.projected.delta  # The scan writes each tile of y over the steps that it has just read.
    last_states = empty(layout.images, node.scans, node.pitch, node.states)
    for part in call.parts:
        items, described = call.project(part)
        scan.run_forward(items, described, described.delta, last_states, True)
        rows = from_pixel(Map.of(out), part.first * node.height * node.width)
        finish.finish(part.tiles, part.node, part.kept, y, rows, keeps, True, not inputs.measures)
    if inputs.measures:
        tallies = right_of(node.tallies, 2 * node.pitch)
        settle(1, tallies, call.workers, node.scanned, node.moments.out_mean, node.moments.out_variance)
        finish.finish(batch.tiles, batch.node, batch.kept, y, Map.of(out), keeps, False, True)


def node_backward(inputs: NodeInputs, moments: Tensor, kept: Tensor, dout: Tensor, gradients: Sequence[Tensor]) -> None:
    call, (down, dneighbour, dweights) = Call(prepared(inputs), moments, kept, is_backward=True), gradients
    node, batch, work = call.node, call.batch, call.layout.work
    terms, places = blank_terms(inputs.weights, len(call.parts) * call.workers)
    share = 1 / (node.batch * call.tokens_per_image) if inputs.measures else 0.0
    partials = Partials(packed(NodeWeights._make(places)), terms.shape[1], terms.shape[0], share, first=0)
    per_image = [empty(node.batch, node.scans, node.pitch, count) for count in (node.states, 1, 1)]
    dlast = torch.zeros_like(per_image[0][: call.layout.images])
    dout = dout.contiguous(memory_format=torch.channels_last)

    finish.mix_back(batch.tiles, batch.node, batch.kept, Map.of(dout), work["dnormed"], partials)
    for index, part in enumerate(call.parts):
        own = partials._replace(first=index * call.workers)
        dnormed, dentered = (call.rows_from(part.first, work[name]) for name in ("dnormed", "dentered"))
        finish.gate_back(part.tiles, part.node, part.kept, dnormed, work["dy"], dentered, own)
        _scan_back(call, part, dlast, per_image)
        dconv = work["dy"]  # The scan has read it.
        projection.project_back(part.segments, part.node, call.layout.projected, work["du"], work["dBC"], dconv, own)
        projection.convolve_back(part.segments, part.node, part.kept, dconv, dentered, own)
    with gradients_of_maps(node.levels, call.neighbour, down, dneighbour, work["dresized"].data) as written:
        given = call.own, call.neighbour, work["dentered"], work["dnormed"]
        entry.enter_back(batch.tiles, batch.node, batch.kept, *given, *written, partials)

    totals = NodeWeights(*torch.sum(terms, 0, out=dweights).split_with_sizes([x.numel() for x in inputs.weights]))
    for total, each in zip((totals.A_log, totals.skip, totals.dt_bias), per_image, strict=True):
        torch.sum(each[:, :, : node.scanned].flatten(2), 0, out=total.view(node.scans, -1))
    totals.A_log.mul_(call.scan_weights[0].flatten().exp().neg_())


def _scan_back(call: Call, part: Images, dlast: Tensor, per_image: list[Tensor]) -> None:
    """Turns the recomputed steps into their gradient. `per_image` takes those of the scan's weights."""
    (items, described), node, work = call.project(part), call.node, call.layout.work
    dB, dC = (call.sequences(work["dBC"], 2 * node.states, column) for column in (0, node.states))
    du, weights = call.sequences(work["du"], node.pitch), (x[part.first :] for x in per_image)
    out = scan.Gradients(du, described.delta, dB, dC, 2 * node.scans * node.states, *weights)
    scan.backward(items, described, call.sequences(work["dy"], 0), dlast, out)
