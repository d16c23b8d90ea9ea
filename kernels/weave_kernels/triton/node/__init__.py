"""A fused WMF node on the GPU. Inference is six launches: `entry`, `projection`, the scan's three, and `finish`.

The backward pass recomputes the scan's inputs. It leaves its matrix products to PyTorch, since a weight's gradient
sums over all tokens, and at 256 channels does not fit in one program.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from weave_kernels.interface import WEIGHT_SUM_EPSILON, NodeInputs, NodeWeights
from weave_kernels.triton.node import entry, finish, projection, resize
from weave_kernels.triton.node.call import Call
from weave_kernels.triton.scan import scan_backward, scan_forward


def _measure(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each column, by BatchNorm's own kernel: `var_mean` is far slower."""
    return torch.batch_norm_update_stats(x, None, None, 0.0)


def node_forward(inputs: NodeInputs, out: Tensor, moments: Tensor, kept: Tensor) -> None:
    call, weights = Call(inputs, moments, kept), inputs.weights
    entered, passed = call.planes["entered"], call.planes["passed"]

    def launch_finish(scans: Tensor | None, out: Tensor | None) -> None:
        finish.finish[(call.pixel_tiles,)](
            scans, entered, passed, *call.gate_weights, weights.out_proj, call.out_bn, weights.mix, weights.mix_bias,
            out, *map(call.planes.get, ("y", "projected", "mixed")), *call.sizes, call.shape,
        )  # fmt: skip

    with torch.cuda.device_of(out):
        entry.enter[call.pixel_tiles, 2](*call.entry_inputs, weights.in_proj, entered, passed, *call.entry_sizes)
        if inputs.measures:
            torch.stack(_measure(entered), out=moments[:, : 2 * call.scanned])
        y = call.empty(*call.woven, call.scans, call.scanned)
        scan_forward(call.scan_inputs(), y, call.empty(len(y), *weights.A_log.shape))
        if inputs.measures:
            launch_finish(y, None)
            torch.stack(_measure(call.planes["projected"]), out=moments[:, 2 * call.scanned :])
        launch_finish(None if inputs.measures else y, out)


def node_backward(inputs: NodeInputs, moments: Tensor, kept: Tensor, dout: Tensor, gradients: Sequence[Tensor]) -> None:
    call, d, (down, dneighbour, dweights) = Call(inputs, moments, kept), dict[str, Tensor](), gradients
    with torch.cuda.device_of(dout), torch.autocast(dout.device.type, enabled=False):
        dentered = torch.empty_like(call.planes["entered"])
        dy, dpassed = _finish_back(call, dout, dentered, d)
        _projection_back(call, dy, dentered, d)
        del dy
        _entry_back(call, dentered, dpassed, down, dneighbour, d)
        torch.cat([d[name].flatten() for name in NodeWeights._fields], out=dweights)


def _batch_norm_back(
    call: Call, dout: Tensor, x: Tensor, norm: tuple[Tensor, ...], epsilon: float
) -> tuple[Tensor, ...]:
    gain, _, mean, variance = (part.float() for part in norm)
    return torch.ops.aten.native_batch_norm_backward(
        dout,
        x,
        gain,
        mean,
        variance,
        mean,
        (variance + epsilon).rsqrt(),
        call.inputs.measures,
        epsilon,
        [True] * 3,
    )


def _finish_back(call: Call, dout: Tensor, dentered: Tensor, d: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    entered, passed, y, projected, mixed = map(
        call.planes.__getitem__, ("entered", "passed", "y", "projected", "mixed")
    )
    weights, epsilon, channels = call.inputs.weights, call.inputs.epsilons.out_bn, mixed.shape[1]
    dmixed = torch.ops.aten.gelu_backward(dout.permute(0, 2, 3, 1).flatten(0, 2).float().contiguous(), mixed)
    gain, shift, mean, variance = (part.float() for part in call.out_bn)
    halves = (torch.batch_norm(projected, gain, shift, mean, variance, False, 0.0, epsilon, False), passed)
    d["mix"] = torch.cat(
        [(dmixed.T @ x.view(call.pixels, 2 * x.shape[1])).view(channels, 2, x.shape[1]) for x in halves], 2
    )
    d["mix_bias"] = dmixed.sum(0)
    mixes = weights.mix.float().view(channels, 2, channels).split([x.shape[1] for x in halves], 2)
    drescaled, dpassed = ((dmixed @ part.flatten(1)).view(call.tokens, part.shape[2]) for part in mixes)
    dprojected, d["out_bn_gain"], d["out_bn_shift"] = _batch_norm_back(call, drescaled, projected, call.out_bn, epsilon)
    dgated, gated = dprojected @ weights.out_proj.float().flatten(1), drescaled
    dy, terms = call.empty(*call.woven, call.scans, call.scanned), call.empty(call.token_tiles, 2, call.scanned)
    finish.gate_back[(call.token_tiles,)](
        y, entered, *call.gate_weights, dgated, gated, dy, dentered, terms, *call.woven, call.shape
    )
    d["out_proj"], (d["out_norm_gain"], d["out_norm_shift"]) = dprojected.T @ gated, terms.sum(0)
    return dy, dpassed


def _projection_back(call: Call, dy: Tensor, dentered: Tensor, d: dict[str, Tensor]) -> None:
    inputs, weights = call.scan_inputs(), call.inputs.weights
    gradients = [call.empty(*x.shape) for x in inputs.tensors]
    scan_backward(inputs, dy, call.empty(len(dy), *inputs.A.shape).zero_(), gradients)
    du_per_scan, ddelta, dA, dB, dC, d["skip"], d["dt_bias"] = gradients
    d["A_log"], u = dA * inputs.A, inputs.u[:, :, :, 0].flatten(0, 2)
    del inputs
    token_proj, dt_proj, ddelta = (
        weights.token_proj.float(),
        weights.dt_proj.float(),
        ddelta.flatten(0, 2).transpose(0, 1),
    )
    # The low-rank steps are u times a weight, so their part in dt_proj's gradient needs no copy of them.
    d["dt_proj"] = (ddelta.transpose(0, 1).flatten(1).T @ u).unflatten(0, (call.scans, -1)) @ token_proj[
        :, : dt_proj.shape[2]
    ].mT
    dper_token = torch.cat(((ddelta @ dt_proj).transpose(0, 1), dB.flatten(0, 2), dC.flatten(0, 2)), 2).flatten(1)
    d["token_proj"], du = dper_token.T @ u, dper_token @ token_proj.flatten(0, 1)
    grid, dconv, terms = (call.token_tiles,), u, call.empty(call.token_tiles, 10, call.scanned)
    projection.activation_back[grid](
        call.planes["entered"], *call.conv_inputs, du, du_per_scan, dconv, terms, *call.woven, call.shape
    )
    projection.convolve_back[grid](dconv, weights.conv, dentered, *call.woven, call.shape)
    d["conv"], d["conv_bias"] = terms.sum(0).T.split([9, 1], 1)


def _entry_back(
    call: Call, dentered: Tensor, dpassed: Tensor, down: Tensor, dneighbour: Tensor, d: dict[str, Tensor]
) -> None:
    inputs, weights = call.inputs, call.inputs.weights
    dentered, d["in_bn_gain"], d["in_bn_shift"] = _batch_norm_back(
        call, dentered, call.planes["entered"], call.in_bn, inputs.epsilons.in_bn
    )
    dscanned, scanned = dentered @ weights.in_proj.float().flatten(1), call.empty(call.tokens, call.scanned)
    is_node = weights.input_weights.numel() > 0
    dresized = torch.empty_like(down) if is_node else dneighbour
    winners = torch.empty_like(down, dtype=torch.int8) if inputs.pools else None
    terms = call.empty(call.pixel_tiles, 2, 3, down.shape[1])
    entry.enter_back[call.pixel_tiles, 2](
        *call.entry_inputs, dscanned, dpassed, scanned, down, dresized, winners, terms, *call.entry_sizes
    )
    sums = terms.sum(0)
    d["in_proj"], (d["norm_gain"], d["norm_shift"], _) = dentered.T @ scanned, sums.sum(0)
    d["input_weights"] = call.empty(0)
    if is_node:
        grid = (call.tiles(dneighbour[:, 0].numel()),)
        resize.resize_back[grid](dresized, winners, dneighbour, *call.sizes, *dneighbour.shape[2:], call.shape)
        positive, direct = weights.input_weights.float().relu(), sums[:, 2].sum(1)
        total = positive.sum() + WEIGHT_SUM_EPSILON
        slope = (direct - direct.flip(0)) * positive.flip(0) + direct * WEIGHT_SUM_EPSILON
        d["input_weights"] = (positive > 0) * slope / total**2
