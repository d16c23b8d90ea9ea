"""A fused WMF node on the CPU: `entry`, `projection`, the scan and `finish`, each on tiles that stay in cache."""

import torch
from torch import Tensor

from weave_kernels.cpu import scan
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.memory import empty, prefer_huge_pages
from weave_kernels.cpu.node import entry, finish, projection, resize
from weave_kernels.cpu.node.call import Call
from weave_kernels.cpu.node.description import Partials
from weave_kernels.interface import Moments, NodeInputs, NodeWeights


def node_forward(inputs: NodeInputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    used = inputs.running or Moments.viewing(moments)
    call, keeps = Call(inputs, used, kept), kept.numel() > 0
    result = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
    prefer_huge_pages(out, kept)
    entry.enter(call.tiles, call.common, *call.maps)
    if inputs.running is None:
        call.measure(call.kept.entered, used.in_mean, used.in_variance)
    y = call.projected.delta  # The scan writes each tile of y over the steps that it has just read.
    for part in call.parts():
        described, items = part.project()
        scan.forward(items, described, described.delta, empty(part.node.batch, *described.A.shape), True)
        rows = result[part.first :] if part.first else result
        finish.finish(part.tiles, part.common, y, rows, keeps, True, inputs.running is not None)
    if inputs.running is None:
        call.measure(call.kept.projected, used.out_mean, used.out_variance)
        finish.finish(call.tiles, call.common, y, result, keeps, False, True)
    if result is not out:
        out.copy_(result)


def node_backward(
    inputs: NodeInputs, moments: Tensor, kept: Tensor, dout: Tensor, down: Tensor, dneighbour: Tensor, dweights: Tensor
) -> None:
    call = Call(inputs, Moments.viewing(moments), kept, is_backward=True)
    node, parts, workers = call.node, call.parts(), torch.get_num_threads()
    dy, du, dBC, dnormed, dentered = call.gradients
    terms = empty(len(parts) * workers, len(dweights)).zero_()
    d = NodeWeights(*terms[0].split([x.numel() for x in inputs.weights]))
    partials = Partials(d, len(dweights), len(terms), 0, 1 / call.tokens if inputs.running is None else 0.0)
    finish.mix_back(call.tiles, call.common, dout.float(), dnormed, partials)
    for index, part in enumerate(parts):
        own = partials._replace(first=index * workers)
        finish.gate_back(part.tiles, part.common, part.rows_of(dnormed), dy, part.rows_of(dentered), own)
        _scan_back(part, dy, du, dBC, own)
        projection.convolve_back(part.segments, part.common, dy, part.rows_of(dentered), own)
    is_resized = inputs.pools or dneighbour.shape != down.shape
    dresized = torch.empty_like(down) if is_resized else dneighbour
    prefer_huge_pages(down, dneighbour, dresized)
    entry.enter_back(call.tiles, call.common, *call.maps, dentered, dnormed, down, dresized, partials)
    if is_resized:
        resize.resize_back(node.batch, node, call.maps[1], dresized, dneighbour.zero_())
    torch.sum(terms, 0, out=dweights)


def _scan_back(call: Call, dy: Matrix, du: Matrix, dBC: Matrix, partials: Partials) -> None:
    """Turns `dy` into the gradient of the depthwise conv's output, and the recomputed steps into their gradient."""
    node, d = call.node, partials.of
    described, items = call.project()
    dA, dskip, dbias = (empty(*x.shape) for x in (described.A, described.skip, described.bias))
    dB, dC = call.as_tensor(dBC, call.workspace).view(
        2, node.batch, node.height, 2 * node.width, node.scans, node.states
    )
    sequences = (call.sequences(dy, 0), call.sequences(du, node.pitch), described.delta)
    scan.backward(described, items, empty(node.batch, *dA.shape).zero_(), *sequences, dA, dB, dC, dskip, dbias)
    for target, value in ((d.A_log, dA * described.A), (d.skip, dskip), (d.dt_bias, dbias)):
        target.add_(value[:, : node.scanned].flatten())
    projection.project_back(call.segments, call.common, call.projected, du, call.projected.delta, dB, dC, dy, partials)
