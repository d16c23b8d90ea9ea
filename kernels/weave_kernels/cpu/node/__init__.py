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
    node, y = call.node, call.projected.delta  # The scan writes each tile of y over the steps that it has just read.
    prefer_huge_pages(out, kept)
    entry.enter(call.tiles, call.common, *call.maps)
    if inputs.running is None:
        call.measure(call.kept.entered, used.in_mean, used.in_variance)
    described, items = call.project()
    scan.forward(items, described, described.delta, empty(node.batch, *described.A.shape), True)
    result = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if inputs.running is None:
        finish.finish(call.tiles, call.common, y, result, keeps, True, False)
        call.measure(call.kept.projected, used.out_mean, used.out_variance)
    finish.finish(call.tiles, call.common, y, result, keeps, inputs.running is not None, True)
    if result is not out:
        out.copy_(result)


def node_backward(
    inputs: NodeInputs, moments: Tensor, kept: Tensor, dout: Tensor, down: Tensor, dneighbour: Tensor, dweights: Tensor
) -> None:
    call = Call(inputs, Moments.viewing(moments), kept, is_backward=True)
    node, workers, (dnormed, dentered, dy, du, dBC) = call.node, torch.get_num_threads(), call.gradients
    terms = empty(workers, len(dweights)).zero_()
    d = NodeWeights(*terms[0].split([x.numel() for x in inputs.weights]))
    partials = Partials(d, len(dweights), workers, 1 / call.tokens if inputs.running is None else 0.0)
    finish.mix_back(call.tiles, call.common, dout.float(), dnormed, partials)
    finish.gate_back(call.tiles, call.common, dnormed, dy, dentered, partials)
    _scan_back(call, dy, du, dBC, partials)
    projection.convolve_back(call.segments, call.common, dy, dentered, partials)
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
        target.copy_(value[:, : node.scanned].flatten())
    projection.project_back(call.segments, call.common, call.projected, du, call.projected.delta, dB, dC, dy, partials)
