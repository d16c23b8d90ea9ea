"""The scan on mamba-ssm's CUDA extension: a second oracle. It needs a reordered copy of each direction.

The extension is called directly, since importing the package around it takes seconds and needs much else.
"""

from collections.abc import Sequence

import selective_scan_cuda
from einops import rearrange
from torch import Tensor

from weave_fusion.ops.reference import in_mambas_layout, to_maps, tokens_last
from weave_kernels.interface import ScanInputs


def _to_maps(x: Tensor, inputs: ScanInputs) -> Tensor:
    batch, height, width, groups, _ = inputs.u.shape
    sequences = rearrange(x.reshape(batch, groups, -1, height * width), "b g n l -> b l g n")
    return to_maps(sequences, inputs.directions, height, width)


def extension_arguments(inputs: ScanInputs) -> tuple[Tensor | None, ...]:
    """u, delta, A, B, C, D, z and delta_bias."""
    *tensors, bias = (x.float() for x in in_mambas_layout(inputs))
    return *tensors, None, bias


def scan_forward(inputs: ScanInputs, y: Tensor, last: Tensor) -> None:
    output, chunk_states = selective_scan_cuda.fwd(*extension_arguments(inputs), inputs.softplus)
    y.copy_(_to_maps(output, inputs))
    last.copy_(chunk_states[:, :, -1, 1::2].reshape(last.shape))


def scan_backward(inputs: ScanInputs, dy: Tensor, dlast: Tensor, gradients: Sequence[Tensor]) -> None:
    if dlast.any():
        raise NotImplementedError("mamba-ssm cannot differentiate through the last state: use another back end")
    arguments = extension_arguments(inputs)
    _, chunk_states = selective_scan_cuda.fwd(*arguments, inputs.softplus)
    doutput = tokens_last(dy, inputs.directions).flatten(1, 2)
    values = selective_scan_cuda.bwd(*arguments, doutput, chunk_states, None, None, inputs.softplus, False)
    for gradient, value in zip(gradients, values, strict=True):
        gradient.copy_(_to_maps(value, inputs) if gradient.ndim == 5 else value.view(gradient.shape))
