"""Which implementation runs a call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from weave_fusion.ops.checks import require_choice

Backend = Literal["auto", "triton", "cpu", "reference", "mamba_ssm"]

_REQUIREMENTS = {
    "triton": ("triton", "Triton, which comes with PyTorch's CUDA builds for Linux"),
    "mamba_ssm": ("selective_scan_cuda", "mamba-ssm with its CUDA extension (the `mamba` extra)"),
}


class _Request(threading.local):
    """Per thread, like `torch.no_grad`. Unlike a ContextVar, `torch.compile` can read it and guard on it."""

    def __init__(self) -> None:
        self.backend = "auto"


request = _Request()
_INSTALLED = {"auto", "cpu", "reference", *(name for name, (module, _) in _REQUIREMENTS.items() if find_spec(module))}


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Runs this thread's calls inside the block, and their backward passes wherever those run, on one back end.

    >>> with use_backend("reference"):
    ...     backend_for(torch.ones(1))
    'reference'
    """
    require_choice("the back end", name, get_args(Backend))
    if name not in _INSTALLED:
        raise ImportError(f"the {name!r} back end needs {_REQUIREMENTS[name][1]}")
    previous, request.backend = request.backend, name
    try:
        yield
    finally:
        request.backend = previous


def backend_for(x: Tensor) -> str:
    """The back end that a call on `x` would take now.

    >>> backend_for(torch.ones(1)), backend_for(torch.ones(1, dtype=torch.float64))
    ('cpu', 'reference')
    """
    return resolve(request.backend, x)


def resolve(requested: str, x: Tensor) -> str:
    """The fastest back end for `x`, or the requested one if it can take `x`."""
    if requested == "auto":
        return next(name for name in ("cpu", "triton", "mamba_ssm", "reference") if _is_native(name, x))
    if not _is_native(requested, x) and not _is_interpreted(requested, x):
        raise ValueError(
            f"the {requested!r} back end takes float32, float16 and bfloat16 tensors on "
            f"{'the CPU' if requested == 'cpu' else 'a CUDA device'}, not {x.dtype} on {x.device}"
        )
    return requested


def _is_native(backend: str, x: Tensor) -> bool:
    if backend == "reference":
        return True
    return x.dtype != torch.float64 and (x.is_cpu if backend == "cpu" else x.is_cuda) and backend in _INSTALLED


def _is_interpreted(backend: str, x: Tensor) -> bool:
    if backend != "triton" or x.dtype == torch.float64:
        return False
    from triton import knobs

    return bool(knobs.runtime.interpret)
