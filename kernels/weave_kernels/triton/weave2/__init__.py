"""A fused WMF2 node on the GPU: `levels`, `projection`, `scan`, `context` and `conv`, planned once for each size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from weave_kernels.interface import WEAVE2_GPU_CHUNK, Weave2Inputs, Weave2Weights, ceil_div, with_range
from weave_kernels.triton.gradients import Gradients
from weave_kernels.triton.launch import Buffer, Plan, planned
from weave_kernels.triton.node.resize import resize_back
from weave_kernels.triton.sums import add_all, describe_sums
from weave_kernels.triton.tiles import BLOCK
from weave_kernels.triton.weave2 import context, conv, levels, projection, scan
from weave_kernels.triton.weave2.call import ROWS, TAP_ROWS, Call, Facts, facts_of


def weave2_forward(inputs: Weave2Inputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    gpu, tensors = inputs.gpu, (*inputs.weights, *inputs.running, inputs.own, inputs.neighbour, moments, kept, out)
    if gpu.out_batches is None:
        _forward(tensors, facts_of(inputs), None)
    else:
        _forward((*tensors, gpu.out_batches), facts_of(inputs), gpu.out_momentum)


def weave2_backward(
    inputs: Weave2Inputs, moments: Tensor, kept: Tensor, dout: Tensor, gradients: Sequence[Tensor]
) -> None:
    dout = dout.contiguous(memory_format=torch.channels_last)
    tensors = (*inputs.weights, *inputs.running, inputs.own, inputs.neighbour, moments, kept, dout, *gradients)
    _backward(tensors, facts_of(inputs))


@planned
def _forward(plan: Plan, buffers: Sequence[Buffer], facts: Facts, momentum: float | None) -> None:
    call, channels = Call(plan, buffers, facts), facts.sizes.channels
    w, (out, *batches), sizes = call.weights, call.others, (call.per_image, *call.size)
    tokens, projected, steps, states, summed, mixed = call.get(
        "tokens", "projected", "steps", "states", "summed", "mixed"
    )
    call.launch(
        levels.weigh, (call.chunks * call.blocks,), call.own, call.neighbour, w.input_weights, summed, tokens,
        *call.get("resized", "winners"), *sizes, *call.source, call.resize, call.of_corners,
    )  # fmt: skip
    call.launch(
        projection.project, (call.chunks,), tokens, w.in_proj, w.in_bias, projected, steps, states, *sizes,
        call.of_tokens, call.for_scan,
    )  # fmt: skip
    call.carry(states)
    rectified = plan.empty(call.pixels * channels, facts.storage)
    call.launch(
        context.add_context, (call.chunks,), projected, steps, states, w.norm_gain, w.norm_shift, w.out_proj,
        *call.get("y", "gated"), summed, rectified, *sizes, call.of_tokens, call.for_scan, call.of_cells,
    )  # fmt: skip
    tallies = call.statistics.new_tallies(call.tiles) if facts.measures else None
    call.launch(
        conv.convolve, (call.tiles,), rectified, w.depthwise, w.pointwise, call.planes["convolved"], mixed, tallies,
        summed, call.bn, out, call.pixels, *call.size, call.of_pixels,
    )  # fmt: skip
    if tallies:
        call.statistics.measure(tallies, call.tiles, facts.processes)
        call.launch(
            conv.finish, (call.tiles * ceil_div(channels, 2 * BLOCK.value),), mixed, summed, call.bn, out,
            (*call.running, *batches, momentum) if batches else (), call.planes["counted"], call.pixels, call.of_pixels,
        )  # fmt: skip


@planned
def _backward(plan: Plan, buffers: Sequence[Buffer], facts: Facts) -> None:
    call, sizes = Call(plan, buffers, facts), facts.sizes
    w, (dout, down, dneighbour, dweights), blocks = call.weights, call.others, call.blocks
    d, counts = Gradients(plan, Weave2Weights, sizes, dweights), (call.per_image, *call.size)
    tokens, projected, steps, states, summed, mixed = call.get(
        "tokens", "projected", "steps", "states", "summed", "mixed"
    )

    def of_tokens(columns: int, dtype: torch.dtype = facts.storage) -> Buffer:
        return plan.empty(call.chunks * WEAVE2_GPU_CHUNK * columns, dtype)

    programs = d.of_matrices(call.tiles, blocks, "bn_gain", "bn_shift")
    call.launch(
        conv.sum_for_norm, (programs, blocks), mixed, call.bn, dout, d.terms.bn_gain, d.terms.bn_shift, programs,
        call.pixels, call.of_pixels,
    )  # fmt: skip
    sums: tuple[Buffer, ...] = ()
    if facts.measures:
        add_all(plan, d.filled())
        sums = call.statistics.sums(d.totals["bn_gain"], d.totals["bn_shift"])
    dconvolved, dsummed = (plan.empty(call.pixels * sizes.channels, facts.storage) for _ in range(2))
    programs = d.of_matrices(call.tiles, blocks, "pointwise")
    call.launch(
        conv.mix_back, (programs, blocks), call.planes["convolved"], mixed, w.pointwise, call.bn, sums, dout,
        dconvolved, d.terms.pointwise, programs, call.pixels, call.of_pixels,
    )  # fmt: skip
    programs = d.of_matrices(ceil_div(call.pixels, TAP_ROWS), blocks, "depthwise")
    call.launch(
        conv.convolve_back, (programs, blocks), summed, w.depthwise, dout, dconvolved, dsummed, d.terms.depthwise,
        programs, call.pixels, *call.size, call.for_taps,
    )  # fmt: skip

    dy, dprojected = of_tokens(sizes.scanned, with_range(facts.storage)), of_tokens(sizes.projected - sizes.heads)
    dstates = plan.empty(2 * call.chunks * sizes.scanned * sizes.states)
    d.of_vectors(call.chunks, "norm_gain", "norm_shift", "in_bias")
    programs = d.of_matrices(call.chunks, 1, "out_proj", "in_proj")
    call.launch(
        context.context_back, (programs,), projected, steps, w.norm_gain, w.norm_shift, w.out_proj,
        *call.get("y", "gated"), dsummed, dy, dprojected, dstates, d.terms.norm_gain, d.terms.norm_shift,
        d.terms.out_proj, programs, call.chunks, *counts, call.of_tokens, call.for_scan, call.of_cells,
    )  # fmt: skip
    call.carry(dstates)
    dcouplings, dsteps = of_tokens(2 * sizes.heads * sizes.states), of_tokens(sizes.heads, torch.float32)
    call.launch(
        scan.scan_back, (call.chunks * sizes.heads,), projected, steps, states, dstates, dy, dprojected, dcouplings,
        dsteps, call.per_image, call.for_scan,
    )  # fmt: skip
    dtokens = of_tokens(sizes.channels)
    call.launch(
        projection.project_back, (programs,), tokens, w.in_proj, projected, dprojected, dcouplings, dsteps, dtokens,
        d.terms.in_proj, d.terms.in_bias, programs, call.chunks, call.of_tokens,
    )  # fmt: skip

    dresized = dconvolved if sizes.weighted else dneighbour
    d.of_vectors(call.chunks * blocks, "input_weights")
    call.launch(
        levels.weigh_back, (call.chunks * blocks,), call.own, call.planes["resized"], w.input_weights, dsummed, dtokens,
        down, dresized, d.terms.input_weights, *counts, call.of_corners,
    )  # fmt: skip
    if not sizes.weighted:
        return add_all(plan, d.filled())
    (programs, described), pixels = describe_sums(d.filled()), call.batch * call.source[0] * call.source[1]
    call.launch(
        resize_back, (programs + ceil_div(pixels, ROWS) * blocks,), dresized, call.planes["winners"], dneighbour,
        described, programs, pixels, *call.size, *call.source, call.of_pixels,
    )  # fmt: skip
