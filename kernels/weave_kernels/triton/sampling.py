"""DCNv3's sampling on the GPU. A row of a tile is one group at one pixel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from weave_kernels import interface
from weave_kernels.interface import SampleInputs

_POINTS, _WIDTH, _ROWS = tl.constexpr(interface.POINTS), tl.constexpr(interface.GROUP_WIDTH), tl.constexpr(32)


@triton.jit
def _split(position: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The pixel before a position, and the fraction beyond it. Far outside, or NaN, becomes just outside."""
    near = tl.where(position > -2.0, tl.minimum(position, size), -2.0)
    low = tl.floor(near)
    return low.to(tl.int32), near - low + position * 0.0


@triton.jit(do_not_specialize=["rows", "height", "width"])
def _sample(
    values: tl.tensor, offsets: tl.tensor, logits: tl.tensor, out: tl.tensor, dvalues: tl.tensor, doffsets: tl.tensor,
    dlogits: tl.tensor, rows: tl.int64, height: tl.int32, width: tl.int32, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out`; or, given the three gradients to fill, reads it as the output's gradient."""
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    live, lane = row < rows, tl.arange(0, _WIDTH)[None, :]
    x, y = (row // GROUPS % width).to(tl.int32), (row // GROUPS // width % height).to(tl.int32)
    scores = tl.where(
        lane < _POINTS, tl.load(logits + row * _POINTS + lane, live & (lane < _POINTS), 0.0), -float("inf")
    )
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)
    total = tl.zeros((_ROWS, _WIDTH), tl.float32)  # The output, or the gradients of the weights.
    if dvalues is not None:
        dout = tl.load(out + row * _WIDTH + lane, live, 0.0)
    for point in range(_POINTS):
        weight, pair = tl.sum(tl.where(lane == point, weights, 0.0), 1, keep_dims=True), 2 * (row * _POINTS + point)
        left, across = _split((x + point // 3 - 1) + tl.load(offsets + pair, live, 0.0), width)
        top, down = _split((y + point % 3 - 1) + tl.load(offsets + pair + 1, live, 0.0), height)
        seen = ()
        for corner in tl.static_range(4):
            line, column = top + corner // 2, left + corner % 2
            inside = live & (line >= 0) & (line < height) & (column >= 0) & (column < width)
            place = (row + ((line - y).to(tl.int64) * width + column - x) * GROUPS) * _WIDTH + lane
            seen += (tl.load(values + place, inside, 0.0),)
            if dvalues is not None:
                share = (down if corner // 2 else 1 - down) * (across if corner % 2 else 1 - across)
                tl.atomic_add(dvalues + place, dout * (weight * share), inside & (lane >= 0), sem="relaxed")
        upper, lower = seen[0] + across * (seen[1] - seen[0]), seen[2] + across * (seen[3] - seen[2])
        sampled = upper + down * (lower - upper)
        if dvalues is None:
            total += weight * sampled
        else:
            slope = (1 - down) * (seen[1] - seen[0]) + down * (seen[3] - seen[2])
            tl.store(doffsets + pair, weight * tl.sum(dout * slope, 1, keep_dims=True), live)
            tl.store(doffsets + pair + 1, weight * tl.sum(dout * (lower - upper), 1, keep_dims=True), live)
            total += tl.where(lane == point, tl.sum(dout * sampled, 1, keep_dims=True), 0.0)
    if dvalues is None:
        tl.store(out + row * _WIDTH + lane, total, live)
    else:
        centred = total - tl.sum(total * weights, 1, keep_dims=True)
        tl.store(dlogits + row * _POINTS + lane, weights * centred, live & (lane < _POINTS))


def _launch(inputs: SampleInputs, *others: Tensor | None) -> None:
    batch, height, width, groups, _ = inputs.values.shape
    rows = batch * height * width * groups
    with torch.cuda.device_of(inputs.values):
        _sample[(triton.cdiv(rows, _ROWS.value),)](*(x.float() for x in inputs), *others, rows, height, width, groups)


def sample_forward(inputs: SampleInputs, out: Tensor) -> None:
    _launch(inputs, out, None, None, None)


def sample_backward(inputs: SampleInputs, dout: Tensor, gradients: Sequence[Tensor]) -> None:
    dvalues, doffsets, dlogits = gradients
    _launch(inputs, dout.contiguous(), dvalues.zero_(), doffsets, dlogits)
