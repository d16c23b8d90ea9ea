"""The scan in standard ONNX operators, for any sequence length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from weave_fusion.ops import reference
from weave_fusion.ops.reference import advance
from weave_kernels.interface import ScanInputs


def scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    # PyTorch's scan operator cannot be exported with dynamic sizes while it tracks gradients.
    detached = inputs.with_tensors(x.detach() for x in inputs.tensors)
    return reference.scan(detached, torch.jit.script_if_tracing(_as_loop) if torch.jit.is_tracing() else _as_scan)


def _as_scan(state: Tensor, A: Tensor, dt: Tensor, u: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Becomes an ONNX `Scan`."""
    from torch._higher_order_ops.scan import scan_op

    def step(state: Tensor, dt: Tensor, u: Tensor, B: Tensor, C: Tensor, A: Tensor) -> Sequence[Tensor]:
        return list(advance(state, A, dt, u, B, C))

    last, y = scan_op(step, [state], [dt, u, B, C], (A,))
    return last, y


def _as_loop(state: Tensor, A: Tensor, dt: Tensor, u: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Becomes an ONNX `Loop` under the TorchScript exporter, which has no `Scan`.

    Appending to an ONNX sequence copies it, so outputs are gathered in runs that keep the sequences short.
    """
    runs = []
    for start in range(0, u.shape[0], 128):
        run = []
        for token in range(start, min(start + 128, u.shape[0])):
            state, y = advance(state, A, dt[token], u[token], B[token], C[token])
            run.append(y)
        runs.append(torch.stack(run))
    return state, torch.cat(runs)
