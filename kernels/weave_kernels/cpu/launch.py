"""Compiles kernels, keeps them on disk, and runs them on PyTorch's intra-op threads.

Numba's own thread pools are either unsafe beside Python threads or unsafe after a fork, and would compete for the
cores with PyTorch's. `torch_parallel_for`, of PyTorch's stable C interface, has neither problem.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, get_type_hints

import numba
import torch
from numba.core import types
from numba.extending import intrinsic

from weave_kernels import constants
from weave_kernels.cpu.simd import LANES, Pointer, pointer_type, subroutine, swap_float_mode

# A decaying state spends long among the denormals, each of which costs some processors a hundred cycles.
_FLUSH_DENORMALS = 0x9FC0
_SCALARS = {int: types.int64, bool: types.int64, float: types.float64, Pointer: pointer_type}

_parallel_for = ctypes.CDLL(
    str(next((Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd]*")))
).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]

# Numba would notice an edit only to this file, not to the functions that a kernel calls.
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted([*Path(__file__).parent.glob("*.py"), Path(constants.__file__)]))
)


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    return types.BaseTuple.from_types([_numba_type(field) for field in get_type_hints(annotation).values()], annotation)


def _formats(kind: Any) -> str:
    if isinstance(kind, types.BaseTuple):
        return "".join(map(_formats, kind))
    return "d" if kind == types.float64 else "q"


def _words(values: tuple[Any, ...]) -> Iterator[float]:
    for value in values:
        if isinstance(value, tuple):
            yield from _words(value)
        else:
            yield value.data_ptr() if isinstance(value, torch.Tensor) else value


def _launch_type(body: Callable[..., None]) -> Any:
    """Items, workers, the scratch memory and its size per worker, then the body's arguments."""
    _item, _scratch, *parameters, _result = get_type_hints(body).values()
    arguments = types.Tuple([_numba_type(parameter) for parameter in parameters])
    return types.Tuple([types.int64, types.int64, pointer_type, types.int64, arguments])


@intrinsic
def _read_launch(_: Any, address: Any, body: Any) -> Any:
    launch = _launch_type(body.typing_key)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(launch).as_pointer()))

    return launch(address, body), emit


class Kernel:
    """Decorates `body(item, scratch, *arguments)`, whose annotations give the arguments' types.

    These may be int, bool, float, `Pointer` (given as a float32 CPU tensor), and named tuples of those.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._pack = struct.Struct(_formats(_launch_type(body))).pack

    @cached_property
    def compiled(self) -> Any:
        body = self._body

        def run_workers(first: int, stop: int, address: int) -> None:
            items, workers, scratch, scratch_size, arguments = _read_launch(address, body)
            mode = swap_float_mode(_FLUSH_DENORMALS)
            for item in range(first * items // workers, stop * items // workers):
                body(item, scratch + first * scratch_size, *arguments)
            swap_float_mode(mode)

        run_workers.__qualname__ = f"{body.__module__}.{body.__name__}.{_SOURCES.hexdigest()[:12]}"
        return numba.cfunc("void(int64, int64, voidptr)", cache=True, error_model="numpy", _nrt=False)(run_workers)

    def __call__(self, items: int, scratch_size: int, *arguments: Any) -> None:
        """Runs the body on `range(items)`. Each thread has `scratch_size` floats of its own, uninitialised."""
        workers, scratch_size = min(items, torch.get_num_threads()), round_up(scratch_size, 32)
        scratch = empty(workers * scratch_size)
        launch = self._pack(*_words((items, workers, scratch, scratch_size, arguments)))
        if _parallel_for(0, workers, 1, self.compiled.address, launch):
            raise RuntimeError(f"PyTorch could not run the kernel {self._body.__name__} on its threads")


def kernel(body: Callable[..., None]) -> Kernel:
    return Kernel(subroutine(body))


def empty(*shape: int) -> torch.Tensor:
    """What kernels read and write, whatever the process's default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@subroutine
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@subroutine
def round_up(count: int, multiple: int = LANES) -> int:
    return ceil_div(count, multiple) * multiple
