"""A fused WMF node on the CPU: `entry`, `projection`, the scan and `finish`, each on tiles that stay in cache."""

import torch
from torch import Tensor

from weave_kernels.cpu import scan
from weave_kernels.cpu.memory import addresses, empty, prefer_huge_pages
from weave_kernels.cpu.node import entry, finish, projection, resize
from weave_kernels.cpu.node.call import Call, Images
from weave_kernels.interface import Moments, NodeInputs, NodeWeights


def node_forward(inputs: NodeInputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    call, keeps = Call(inputs, inputs.running or Moments.viewing(moments), kept), kept.numel() > 0
    layout, batch = call.layout, call.batch
    result = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
    prefer_huge_pages(out)
    entry.enter(batch.tiles, batch.common, *call.maps)
    if inputs.running is None:
        call.settle(0, 1)
    y = layout.projected.delta  # The scan writes each tile of y over the steps that it has just read.
    last_states = empty(layout.images, *call.scan_weights[0].shape)
    for part in call.parts:
        items, described = call.project(part)
        scan.forward(items, described, described.delta, last_states, True)
        rows = result[part.first :] if part.first else result
        finish.finish(part.tiles, part.common, y, rows, keeps, True, inputs.running is not None)
    if inputs.running is None:
        call.settle(2, 2)
        finish.finish(batch.tiles, batch.common, y, result, keeps, False, True)
    if result is not out:
        out.copy_(result)


def node_backward(
    inputs: NodeInputs, moments: Tensor, kept: Tensor, dout: Tensor, down: Tensor, dneighbour: Tensor, dweights: Tensor
) -> None:
    call = Call(inputs, Moments.viewing(moments), kept, is_backward=True)
    node, batch, d, workers = call.node, call.batch, call.layout.gradients, torch.get_num_threads()
    terms, sizes = empty(len(call.parts) * workers, dweights.numel()).zero_(), [x.numel() for x in inputs.weights]
    share = 1 / (node.batch * call.tokens_per_image) if inputs.running is None else 0.0
    partials = [*addresses(terms, sizes)[:-1], dweights.numel(), terms.shape[0], share]  # `Partials`, but for its last
    per_image = [empty(node.batch, *x.shape) for x in call.scan_weights]
    dlast = empty(call.layout.images, *call.scan_weights[0].shape).zero_()

    finish.mix_back(batch.tiles, batch.common, dout.float(), d.normed, partials, 0)
    for index, part in enumerate(call.parts):
        own = [*partials, index * workers]
        dnormed, dentered = (call.rows_from(part.first, x) for x in (d.normed, d.entered))
        finish.gate_back(part.tiles, part.common, dnormed, d.y, dentered, own)
        _scan_back(call, part, dlast, per_image)
        projection.project_back(part.segments, part.common, call.layout.projected, d.u, d.BC, d.y, own)
        projection.convolve_back(part.segments, part.common, d.y, dentered, own)
    is_resized = inputs.pools or dneighbour.shape != down.shape
    dresized = d.resized.data if is_resized else dneighbour
    prefer_huge_pages(down, dneighbour)
    entry.enter_back(batch.tiles, batch.common, *call.maps, d.entered, d.normed, down, dresized, partials, 0)
    if is_resized:
        resize.resize_back(node.batch, node, call.maps[1], dresized, dneighbour)

    totals = NodeWeights(*torch.sum(terms, 0, out=dweights).split_with_sizes(sizes))
    per_image[0] *= call.scan_weights[0]
    for total, each in zip((totals.A_log, totals.skip, totals.dt_bias), per_image, strict=True):
        torch.sum(each[:, :, : node.scanned].flatten(2), 0, out=total.view(node.scans, -1))


def _scan_back(call: Call, part: Images, dlast: Tensor, per_image: list[Tensor]) -> None:
    """Turns the recomputed steps into their gradient. `per_image` takes those of the scan's weights."""
    (items, described), node, d = call.project(part), call.node, call.layout.gradients
    dB, dC = (call.sequences(d.BC, 2 * node.states, column) for column in (0, node.states))
    weights = [x.data_ptr() + 4 * part.first * x.stride(0) for x in per_image]
    out = (call.sequences(d.u, node.pitch), described.delta, dB, dC, 2 * node.scans * node.states, weights)
    scan.backward(items, described, call.sequences(d.y, 0), dlast, out)
