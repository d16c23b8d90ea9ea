"""What a back end is given. Its functions fill outputs that the caller has made, and never see an empty input.

    scan_forward(inputs, y, last)
    scan_backward(inputs, dy, dlast, gradients)

Inputs may have any strides. Outputs are float32, and `gradients` follows `inputs.tensors`. Each output is contiguous
or, with 1 direction only, has its tokens last in memory.

    node_forward(inputs, out, moments, kept)
    node_backward(inputs, moments, kept, dout, down, dneighbour, dweights)

Maps are channels-last, and all else is contiguous. `moments` is the mean and the variance of the two BatchNorms'
channels, `[2, 3 * scanned]`, and is filled only along with `kept`, which holds what the backward pass does not
recompute. `dweights` is the gradients of `inputs.weights`, flattened and joined.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class ScanInputs(NamedTuple):
    u: Tensor  # [batch, height, width, groups, channels]
    delta: Tensor  # like u
    A: Tensor  # [groups, channels, states]
    B: Tensor  # [batch, height, width, groups, states]
    C: Tensor  # like B
    skip: Tensor  # [groups, channels]
    bias: Tensor  # like skip
    softplus: bool
    directions: int

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:-2]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "ScanInputs":
        u, delta, A, B, C, skip, bias = tensors
        return ScanInputs(u, delta, A, B, C, skip, bias, self.softplus, self.directions)


WEIGHT_SUM_EPSILON = 1e-4
CPU_TILE = 32  # tokens


class NodeWeights(NamedTuple):
    input_weights: Tensor  # A node's two. A bare WMF has none, and neither weights nor activates its inputs.
    norm_gain: Tensor
    norm_shift: Tensor
    in_proj: Tensor
    in_bn_gain: Tensor
    in_bn_shift: Tensor
    conv: Tensor
    conv_bias: Tensor
    token_proj: Tensor
    dt_proj: Tensor
    dt_bias: Tensor
    A_log: Tensor
    skip: Tensor
    out_norm_gain: Tensor
    out_norm_shift: Tensor
    out_proj: Tensor
    out_bn_gain: Tensor
    out_bn_shift: Tensor
    mix: Tensor
    mix_bias: Tensor


class Moments(NamedTuple):
    in_mean: Tensor
    in_variance: Tensor
    out_mean: Tensor
    out_variance: Tensor

    @classmethod
    def viewing(cls, moments: Tensor) -> "Moments":
        split = moments.shape[1] // 3 * 2
        return cls(moments[0, :split], moments[1, :split], moments[0, split:], moments[1, split:])


class Epsilons(NamedTuple):
    norm: float
    in_bn: float
    out_norm: float
    out_bn: float


class NodeInputs(NamedTuple):
    own: Tensor  # [batch, channels, height, width]
    neighbour: Tensor  # Resized bilinearly, or pooled to half its size.
    weights: NodeWeights
    running: Moments | None  # None to normalise with the batch's own.
    epsilons: Epsilons
    pools: bool


def kept_widths(channels: int, scanned: int) -> tuple[int, ...]:
    """Floats per pixel of in_proj's output, the passed channels, the summed scan, out_proj's and the mix's output.

    There is room to pad rows to whole vectors.
    """
    wide, narrow, passed = ((count + 15) // 16 * 16 for count in (channels, scanned, channels - scanned))
    return 4 * narrow, 2 * passed, 2 * narrow, 2 * narrow, wide


def checkpoint_floats(batch: int, tokens: int, groups: int, channels: int, states: int) -> int:
    """Room for a CPU scan's state before each tile of tokens. On a CPU, `kept` ends with it."""
    per_state = ((channels + 15) // 16 * 16) * ((states + 3) // 4 * 4)
    return batch * groups * ((tokens + CPU_TILE - 1) // CPU_TILE) * per_state
