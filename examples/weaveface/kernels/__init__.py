"""Kernels for DCNv3 and CBAM. The layers in `weaveface.model` are their definitions.

They are built from the parts in `weave_kernels`, which ships in the same wheel.
"""

from typing import NamedTuple

from torch import Tensor

POINTS = 9
GROUP_WIDTH = 16
GATE_SIZE = 7  # of CBAM's convolution


class DeformableWeights(NamedTuple):
    input_proj: Tensor
    input_bias: Tensor
    conv: Tensor
    conv_bias: Tensor
    norm_gain: Tensor
    norm_shift: Tensor
    offset: Tensor
    offset_bias: Tensor
    mask: Tensor
    mask_bias: Tensor
    output_proj: Tensor  # With any narrowing folded in.
    output_bias: Tensor


class AttentionWeights(NamedTuple):
    first: Tensor
    first_bias: Tensor
    second: Tensor
    second_bias: Tensor
    conv: Tensor
    norm_gain: Tensor
    norm_shift: Tensor
    mean: Tensor
    variance: Tensor
