"""A fused WMF node on the GPU: `entry`, `projection`, the scan and `finish`, planned once for each size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from weave_kernels.interface import NodeInputs, NodeWeights, ceil_div, with_range
from weave_kernels.triton.gradients import Gradients
from weave_kernels.triton.launch import Buffer, Plan, planned
from weave_kernels.triton.node import entry, finish, projection, resize
from weave_kernels.triton.node.call import ROWS, Call, Facts, facts_of
from weave_kernels.triton.sums import add_all, describe_sums
from weave_kernels.triton.tiles import BLOCK

_OF_THE_SCAN = ("A_log", "skip", "dt_bias")


def node_forward(inputs: NodeInputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    gpu, tensors = inputs.gpu, (*inputs.weights, *inputs.running, inputs.own, inputs.neighbour, moments, kept, out)
    if gpu.in_batches is None:
        _forward(tensors, facts_of(inputs), ())
    else:
        _forward((*tensors, gpu.in_batches, gpu.out_batches), facts_of(inputs), (gpu.in_momentum, gpu.out_momentum))


def node_backward(inputs: NodeInputs, moments: Tensor, kept: Tensor, dout: Tensor, gradients: Sequence[Tensor]) -> None:
    dout = dout.contiguous(memory_format=torch.channels_last)
    tensors = (*inputs.weights, *inputs.running, inputs.own, inputs.neighbour, moments, kept, dout, *gradients)
    _backward(tensors, facts_of(inputs))


@planned
def _forward(plan: Plan, buffers: Sequence[Buffer], facts: Facts, momenta: Sequence[float]) -> None:
    call, sizes = Call(plan, buffers, facts), facts.sizes
    w, (out, *batches), tiles = call.weights, call.others, 2 * call.pixel_tiles
    activated, spreads, entered, projected = call.get("activated", "spreads", "entered", "projected")

    tallies = call.in_statistics.new_tallies(tiles) if facts.measures else None
    call.launch(
        entry.enter, (tiles,), *call.maps, w, activated, spreads, entered, tallies, *call.counts, *call.source,
        call.resize,
    )  # fmt: skip
    if tallies:
        call.in_statistics.measure(tallies, tiles, facts.processes)
    call.project()
    scans = plan.empty(2 * call.pixels * sizes.scans * sizes.scanned, with_range(facts.storage))
    call.scan.forward(scans, kept=call.planes["states"])

    tallies = call.out_statistics.new_tallies(call.token_tiles) if facts.measures else None
    call.launch(
        finish.gate, (call.token_tiles,), scans, entered, w, call.in_bn, call.planes["y"], projected, tallies,
        call.pixels,
    )  # fmt: skip
    if tallies:
        call.out_statistics.measure(tallies, call.token_tiles, facts.processes)
    running = [(*call.running[2 * i : 2 * i + 2], batches[i], momentum) for i, momentum in enumerate(momenta)]
    call.launch(
        finish.mix, (call.pixel_tiles * ceil_div(sizes.channels, 2 * BLOCK.value),), activated, spreads, projected, w,
        call.in_bn, call.out_bn, out, call.planes["slope"], *(running or [(), ()]), call.planes["counted"],
        call.pixels,
    )  # fmt: skip


@planned
def _backward(plan: Plan, buffers: Sequence[Buffer], facts: Facts) -> None:
    call, sizes = Call(plan, buffers, facts), facts.sizes
    w, (dout, down, dneighbour, dweights), tokens = call.weights, call.others, 2 * call.pixels
    d, blocks = Gradients(plan, NodeWeights, sizes, dweights), ceil_div(sizes.scanned, BLOCK.value)
    activated, spreads, entered, projected = call.get("activated", "spreads", "entered", "projected")

    def plane(columns: int, dtype: torch.dtype = facts.storage) -> Buffer:
        return plan.empty(tokens * columns, dtype)

    dnormed, splits = plane(sizes.channels), blocks + ceil_div(sizes.channels - sizes.scanned, BLOCK.value)
    d.of_vectors(call.pixel_tiles, "mix_bias")
    d.of_vectors(2 * call.pixel_tiles, "out_bn_gain", "out_bn_shift")
    programs = d.of_matrices(call.pixel_tiles, 2 * splits, "mix")
    call.launch(
        finish.mix_back, (programs, splits, 2), activated, spreads, projected,
        w, call.out_bn, call.planes["slope"], dout, dnormed, d.terms, programs, call.pixels,
    )  # fmt: skip
    if call.keeps_scan_inputs:
        add_all(plan, d.filled())
    else:
        call.project(d.filled())

    sums = call.out_statistics.sums(d.totals["out_bn_gain"], d.totals["out_bn_shift"]) if facts.measures else ()
    dy, dgate, dconv = plane(sizes.scanned, with_range(facts.storage)), plane(sizes.scanned), plane(sizes.scanned)
    d.of_vectors(call.token_tiles, "out_norm_gain", "out_norm_shift", "in_bn_gain", "in_bn_shift", "conv", "conv_bias")
    programs = d.of_matrices(call.token_tiles, 1, "out_proj")
    call.launch(
        finish.gate_back, (programs,), call.planes["y"], entered, projected, w,
        call.in_bn, call.out_bn, sums, dnormed, dy, dgate, d.terms, programs, call.pixels,
    )  # fmt: skip
    du, ddelta = plane(sizes.scans * sizes.scanned), plane(sizes.scans * sizes.scanned, torch.float32)
    dB, (dA, dskip, dbias) = plane(sizes.scans * blocks * 2 * sizes.states), map(d.totals.get, _OF_THE_SCAN)
    gradients: Any = (du, ddelta, dA, dB, dB.part(sizes.states), dskip, dbias)
    scan_sums = call.scan.backward(dy, gradients, kept=call.planes["states"])
    programs = d.of_matrices(call.token_tiles, blocks, "token_proj", "dt_proj")
    call.launch(
        projection.project_back, (programs, blocks), entered, w,
        call.in_bn, *call.get("u", "low"), du, ddelta, dB, dconv, d.terms, programs, *call.counts,
    )  # fmt: skip
    add_all(plan, [*scan_sums, *d.filled()])

    sums = call.in_statistics.sums(d.totals["in_bn_gain"], d.totals["in_bn_shift"]) if facts.measures else ()
    dresized = plan.empty(call.pixels * sizes.channels, facts.storage) if sizes.weighted else dneighbour
    winners = plan.empty(call.pixels * sizes.channels, torch.int8) if call.resize == "pool" else None
    d.of_vectors(2 * call.pixel_tiles, "input_weights", "norm_gain", "norm_shift")
    programs = d.of_matrices(2 * call.pixel_tiles, 1, "in_proj")
    call.launch(
        entry.enter_back, (programs,), *call.maps, w, call.in_bn, sums,
        activated, spreads, entered, dconv, dgate, dnormed, down, dresized, winners, d.terms, programs, *call.counts,
        *call.source, call.resize,
    )  # fmt: skip
    if not sizes.weighted:
        return add_all(plan, d.filled())
    (programs, described), pixels = describe_sums(d.filled()), call.batch * call.source[0] * call.source[1]
    call.launch(
        resize.resize_back, (programs + ceil_div(pixels, ROWS) * ceil_div(sizes.channels, BLOCK.value),), dresized,
        winners, dneighbour, described, programs, pixels, *call.counts[1:], *call.source,
    )  # fmt: skip
