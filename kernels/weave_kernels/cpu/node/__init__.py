"""A fused WMF node on the CPU: `entry`, `projection`, the scan and `finish`, each on tiles that stay in cache."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from weave_kernels.cpu import scan
from weave_kernels.cpu.launch import ceil_div, round_up
from weave_kernels.cpu.matrices import Matrix
from weave_kernels.cpu.memory import empty, prefer_huge_pages
from weave_kernels.cpu.node import entry, finish, projection, resize
from weave_kernels.cpu.node.description import PIXELS, Kept, Node, Partials
from weave_kernels.cpu.simd import LANES
from weave_kernels.cpu.tiles import Strided
from weave_kernels.interface import Moments, NodeInputs, NodeWeights, kept_widths, measure


def _floats(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([x if x.dtype is torch.float32 else x.float() for x in tensors])


class _Call:
    """What the forward and the backward pass have in common."""

    def __init__(self, inputs: NodeInputs, moments: Moments, kept: Tensor) -> None:
        batch, channels, height, width = inputs.own.shape
        weights = NodeWeights(*_floats(inputs.weights))
        scans, scanned, states = weights.A_log.shape
        rank = weights.dt_proj.shape[2]
        self.pitch, self.pixels = round_up(scanned, LANES), batch * height * width
        self.tokens, self.tiles = 2 * self.pixels, ceil_div(self.pixels, PIXELS)
        self.segments = batch * height * ceil_div(width, PIXELS)
        self.maps = _floats((inputs.own, inputs.neighbour))
        self.node = Node(
            batch, height, width, inputs.neighbour.shape[2], inputs.neighbour.shape[3], channels, scanned, scans, states, rank, self.pitch,
            weights.input_weights.numel() > 0, inputs.pools, weights, Moments(*_floats(moments)), inputs.epsilons,
        )  # fmt: skip
        widths = kept_widths(channels, scanned)
        self.storage = kept if kept.numel() else empty(self.pixels * (widths[0] + widths[1]))
        self.starts = [self.pixels * start for start in accumulate(widths, initial=0)]
        pitches = (2 * self.pitch, widths[1] // 2, self.pitch, self.pitch, round_up(channels, LANES))
        address = self.storage.data_ptr()
        self.kept = Kept(
            *[Matrix(address + 4 * start, pitch) for start, pitch in zip(self.starts, pitches, strict=False)]
        )

    def rows(self, columns: int) -> Matrix:
        """A row for each token."""
        return Matrix(empty(self.tokens, columns), columns)

    def measure(self, plane: int, halves: int, mean: Tensor, variance: Tensor) -> None:
        values = self.storage[self.starts[plane] :][: self.tokens * halves * self.pitch].view(self.tokens, -1)
        for target, found in zip((mean, variance), measure(values), strict=True):
            target.view(halves, -1).copy_(found.view(halves, -1)[:, : self.node.scanned])

    def project(self) -> tuple[projection.Projected, scan.Scan, int]:
        """The scan's inputs, and its number of items. It takes the padding for channels too, which stay zero."""
        node, weights = self.node, self.node.weights
        per_scan = node.rank + 2 * node.states
        projected = projection.Projected(
            *map(self.rows, (self.pitch, round_up(node.scans * per_scan, LANES), node.scans * self.pitch))
        )
        projection.project(self.segments, node, self.kept, projected)
        A, skip, bias = weights.A_log.exp().neg_(), weights.skip, weights.dt_bias
        if padding := self.pitch - node.scanned:
            A, skip, bias = F.pad(A, (0, 0, 0, padding)), F.pad(skip, (0, padding)), F.pad(bias, (0, padding))
        first_B, pitch = projected.per_token.data.data_ptr() + 4 * node.rank, projected.per_token.pitch
        B, C = (self.sequences(Matrix(first_B + 4 * offset, pitch), per_scan) for offset in (0, node.states))
        part, parts = scan.split_channels(node.batch * node.scans, self.pitch)
        described = scan.Scan(
            self.sequences(projected.u, 0), self.sequences(projected.delta, self.pitch), B, C, A, skip, bias,
            True, node.scans, node.height, 2 * node.width, node.scans, self.pitch, node.states, part,
        )  # fmt: skip
        return projected, described, node.batch * node.scans * parts

    def sequences(self, x: Matrix, per_scan: int) -> Strided:
        return Strided(x.data, 2 * self.node.height * self.node.width * x.pitch, x.pitch, per_scan, 1)


def node_forward(inputs: NodeInputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    used = inputs.running or Moments.viewing(moments)
    call, keeps = _Call(inputs, used, kept), kept.numel() > 0
    node = call.node
    prefer_huge_pages(out, kept)
    entry.enter(call.tiles, node, *call.maps, call.kept)
    if inputs.running is None:
        call.measure(0, 2, used.in_mean, used.in_variance)
    _projected, described, items = call.project()
    y = call.rows(node.scans * call.pitch)
    scan.forward(items, described, call.sequences(y, call.pitch), empty(node.batch, *described.A.shape))
    del _projected, described
    result = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if inputs.running is None:
        finish.finish(call.tiles, node, call.kept, y, result, keeps, True, False)
        call.measure(3, 1, used.out_mean, used.out_variance)
    finish.finish(call.tiles, node, call.kept, y, result, keeps, inputs.running is not None, True)
    if result is not out:
        out.copy_(result)


def node_backward(
    inputs: NodeInputs, moments: Tensor, kept: Tensor, dout: Tensor, down: Tensor, dneighbour: Tensor, dweights: Tensor
) -> None:
    call = _Call(inputs, Moments.viewing(moments), kept)
    node, workers, sizes = call.node, torch.get_num_threads(), [x.numel() for x in inputs.weights]
    prefer_huge_pages(down, dneighbour)
    terms = empty(workers, len(dweights)).zero_()
    d = NodeWeights(*terms[0].split(sizes))
    partials = Partials(d, len(dweights), workers, 1 / call.tokens if inputs.running is None else 0.0)
    dnormed, dentered, dy = map(call.rows, (round_up(node.channels, LANES), 2 * call.pitch, call.pitch))
    finish.mix_back(call.tiles, node, call.kept, dout.float(), dnormed, partials)
    finish.gate_back(call.tiles, node, call.kept, dnormed, dy, dentered, partials)
    dconv = _scan_back(call, dy, partials)
    projection.convolve_back(call.segments, node, call.kept, dconv, dentered, partials)
    is_resized = inputs.pools or dneighbour.shape != down.shape
    dresized = torch.empty_like(down) if is_resized else dneighbour
    entry.enter_back(call.tiles, node, *call.maps, call.kept, dentered, dnormed, down, dresized, partials)
    if is_resized:
        resize.resize_back(node.batch, node, call.maps[1], dresized, dneighbour.zero_())
    torch.sum(terms, 0, out=dweights)


def _scan_back(call: _Call, dy: Matrix, partials: Partials) -> Matrix:
    """Returns the gradient of the depthwise conv's output, in the memory of `dy`."""
    node, d = call.node, partials.of
    projected, described, items = call.project()
    du, ddelta = call.rows(node.scans * call.pitch), call.rows(node.scans * call.pitch)
    dA, dskip, dbias = (empty(*x.shape) for x in (described.A, described.skip, described.bias))
    dB, dC = empty(2, node.batch, node.height, 2 * node.width, node.scans, node.states)
    sequences = (call.sequences(dy, 0), call.sequences(du, call.pitch), call.sequences(ddelta, call.pitch))
    scan.backward(described, items, empty(node.batch, *dA.shape).zero_(), *sequences, dA, dB, dC, dskip, dbias)
    for target, value in ((d.A_log, dA * described.A), (d.skip, dskip), (d.dt_bias, dbias)):
        target.copy_(value[:, : node.scanned].flatten())
    projection.project_back(call.segments, node, call.kept, projected, du, ddelta, dB, dC, dy, partials)
    return dy
