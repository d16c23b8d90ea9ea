"""What a scan back end is given. Each back end is a module with two functions that fill the caller's outputs:

    scan_forward(inputs, y, last)
    scan_backward(inputs, dy, dlast, gradients)

Inputs are not empty and may have any strides. Outputs are float32, and `gradients` follows `inputs.tensors`.
Each output is contiguous or, with 1 direction only, has its tokens last in memory.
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
        return self._make((*tensors, self.softplus, self.directions))
