"""Which implementation runs a call."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from weave_fusion.ops.checks import require_choice
from weave_fusion.ops.tracing import is_exported, is_transformed

Backend = Literal["auto", "triton", "cpu", "portable", "reference", "mamba_ssm"]

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MODULES = {"cpu": "numba", "triton": "triton", "mamba_ssm": "selective_scan_cuda"}
_NEEDS = {
    "cpu": "a Numba that works with this NumPy: `pip install --upgrade numba`",
    "triton": "Triton, which comes with PyTorch's CUDA builds for Linux, and a C compiler with Python's headers",
    "mamba_ssm": "mamba-ssm's CUDA extension: `MAMBA_KEEP_CUDA_BUILD=TRUE pip install --no-build-isolation mamba-ssm`",
}
_MISSING = {name for name, module in _MODULES.items() if find_spec(module) is None}

unusable = {name: f"{_MODULES[name]} is not installed" for name in _MISSING}
_reported: set[str] = set()


class KernelWarning(RuntimeWarning):
    """A device's kernels cannot run, so the slower portable back end stands in for them."""


class _Request(threading.local):
    """Per thread, like `torch.no_grad`. Unlike a ContextVar, `torch.compile` can read it and guard on it."""

    def __init__(self) -> None:
        self.backend = "auto"


request = _Request()


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Runs this thread's calls inside the block, and their backward passes wherever those run, on one back end.

    >>> with use_backend("reference"):
    ...     backend_for(torch.ones(1))
    'reference'
    """
    require_choice("the back end", name, get_args(Backend))
    if name in _MISSING:
        raise ImportError(f"the {name!r} back end needs {_NEEDS[name]}")
    previous, request.backend = request.backend, name
    try:
        yield
    finally:
        request.backend = previous


def backend_for(x: Tensor) -> str:
    """The back end that a call on `x` would take now.

    >>> backend_for(torch.ones(1)), backend_for(torch.ones(1, dtype=torch.float64))
    ('cpu', 'portable')
    """
    return resolve(request.backend, x)


def resolve(requested: str, x: Tensor) -> str:
    """The fastest back end for `x`, or the requested one if it can take `x`."""
    own = native(x)
    if requested == "auto":
        return "portable" if own is None or own in unusable else own
    on_cuda = requested == "mamba_ssm" and own == "triton"
    if requested in _MODULES and requested != own and not on_cuda and not _is_interpreted(requested, x):
        raise ValueError(
            f"the {requested!r} back end takes float32, float16 and bfloat16 tensors on "
            f"{'the CPU' if requested == 'cpu' else 'a CUDA device'}, not {x.dtype} on {x.device}"
        )
    return requested


def native(x: Tensor) -> str | None:
    if x.dtype not in _KERNEL_DTYPES:
        return None
    return "cpu" if x.is_cpu else "triton" if x.is_cuda else None


def _is_interpreted(backend: str, x: Tensor) -> bool:
    if backend != "triton" or x.dtype not in _KERNEL_DTYPES:
        return False
    from triton import knobs

    return bool(knobs.runtime.interpret)


def report_unusable(x: Tensor) -> None:
    """Warns, once for each back end, if the one for `x` is out of use."""
    if (name := native(x)) in unusable and name not in _reported:
        _reported.add(name)
        warnings.warn(
            f"weave_fusion is using its slower portable back end, since the {name!r} kernels cannot run: "
            f"{unusable[name]}. They need {_NEEDS[name]}. `python -m weave_fusion` checks them.",
            KernelWarning,
            stacklevel=2,
        )


def why_no_operators() -> str | None:
    """Why a call must consist of PyTorch's own operators, if it must.

    A program of `torch.export` may keep the scan's operator, if the user has named its kernels.
    """
    if is_transformed():
        return "torch.func or forward-mode AD is active"
    if is_exported() and (request.backend not in _MODULES or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()):
        return "it is being exported"
    return None
