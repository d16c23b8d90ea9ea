"""Compiles kernels, keeps them on disk, and runs them on PyTorch's intra-op threads.

Numba's own thread pools are either unsafe beside Python threads or unsafe after a fork, and would compete for the
cores with PyTorch's. `torch_parallel_for`, of PyTorch's stable C interface, has neither problem.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import numba
import torch
from numba.core import types
from numba.extending import intrinsic

from weave_kernels.cpu.runtime import FLUSH_DENORMALS, new_arena, release, swap_float_mode
from weave_kernels.cpu.simd import Pointer, inline, pointer_type, subroutine

_SCALARS = {
    int: types.int64,
    bool: types.int64,
    float: types.float64,
    Pointer: pointer_type,
    torch.Tensor: pointer_type,
}

_parallel_for = ctypes.CDLL(
    str(next((Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd]*")))
).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


def _fingerprint(body: Callable[..., None]) -> str:
    """Numba's cache would notice an edit only to this file, not to the functions that a kernel calls."""
    sources = sorted({*Path(__file__).parents[1].rglob("*.py"), *Path(body.__code__.co_filename).parent.glob("*.py")})
    code = b"".join(path.read_bytes() for path in sources if path.parent.name != "triton")
    return hashlib.sha256(code).hexdigest()[:12]


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    return types.BaseTuple.from_types([_numba_type(field) for field in get_type_hints(annotation).values()], annotation)


def _formats(kind: Any) -> str:
    if isinstance(kind, types.BaseTuple):
        return "".join(map(_formats, kind))
    return "d" if kind == types.float64 else "q"


def flatten(values: tuple[Any, ...]) -> list[float]:
    """Arguments as the words that a kernel reads. Several launches can share the result, in place of the tuple."""
    words: list[float] = []
    for value in values:
        kind = type(value)
        if kind is int or kind is bool or kind is float:
            words.append(value)
        elif isinstance(value, torch.Tensor):
            words.append(value.data_ptr())
        else:
            words += value if kind is list else flatten(value)
    return words


def _launch_type(body: Callable[..., None]) -> Any:
    """The number of items and of workers, then the body's arguments."""
    _share, *parameters, _result = get_type_hints(body).values()
    return types.Tuple([types.int64, types.int64, types.Tuple([_numba_type(kind) for kind in parameters])])


@intrinsic
def _read_launch(_: Any, address: Any, body: Any) -> Any:
    launch = _launch_type(body.typing_key)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(launch).as_pointer()))

    return launch(address, body), emit


class Share(NamedTuple):
    """The items that one worker takes, and the arena for its scratch memory."""

    worker: int
    first: int
    stop: int
    arena: Pointer


class Kernel:
    """Made from `body(share, *arguments)`, whose annotations give the arguments' types.

    These may be int, bool, float, `Pointer` or `Tensor` (a float32 CPU tensor), and named tuples of those.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self.name = body, body.__name__
        self._pack = struct.Struct(_formats(_launch_type(body))).pack

    @cached_property
    def compiled(self) -> Any:
        body = self._body

        def run_workers(first: int, stop: int, address: int) -> None:
            items, workers, arguments = _read_launch(address, body)
            mode, arena = swap_float_mode(FLUSH_DENORMALS), new_arena()
            for worker in range(first, stop):
                body(Share(worker, worker * items // workers, (worker + 1) * items // workers, arena), *arguments)
                release(arena)
            swap_float_mode(mode)

        run_workers.__qualname__ = f"{body.__module__}.{body.__name__}.{_fingerprint(body)}"
        return numba.cfunc("void(int64, int64, voidptr)", cache=True, error_model="numpy", _nrt=False)(run_workers)

    def __call__(self, items: int, *arguments: Any) -> None:
        """Shares `range(items)` among PyTorch's threads."""
        workers = min(items, torch.get_num_threads())
        launch = self._pack(items, workers, *flatten(arguments))
        if _parallel_for(0, workers, 1, self.compiled.address, launch):
            raise RuntimeError(f"PyTorch could not run the kernel {self.name} on its threads")


def kernel(body: Callable[..., None]) -> Kernel:
    return Kernel(subroutine(body))


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
