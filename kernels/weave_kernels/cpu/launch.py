"""Compiles kernels, keeps them on disk, and runs them on PyTorch's intra-op threads.

Numba's own thread pools are either unsafe beside Python threads or unsafe after a fork, and would compete for the
cores with PyTorch's. `torch_parallel_for`, of PyTorch's stable C interface, has neither problem.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, get_type_hints

import numba
import torch
from numba.core import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

import weave_kernels
from weave_kernels import interface
from weave_kernels.cpu import guards
from weave_kernels.cpu.arguments import Locate, layout_of, numba_type, struct_format, to_words
from weave_kernels.cpu.runtime import FLUSH_DENORMALS, is_intact, new_arena, release, swap_float_mode
from weave_kernels.cpu.simd import Pointer, inline, pointer_type, subroutine

_parallel_for = ctypes.CDLL(
    str(next((Path(torch.__file__).parent / "lib").glob("*torch_cpu.[sd]*")))
).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
_compile = partial(numba.cfunc, "void(int64, int64, voidptr)", error_model="numpy", _nrt=False)

ceil_div, round_up = inline(interface.ceil_div), inline(interface.round_up)


class Share(NamedTuple):
    """The items that one worker takes, and the arena for its scratch memory."""

    worker: int
    first: int
    stop: int
    arena: Pointer


def _parameters(body: Callable[..., None]) -> list[Any]:
    _share, *parameters, _result = get_type_hints(body).values()
    return parameters


def _launch_type(body: Callable[..., None]) -> Any:
    """The number of items and of workers, where the workers report faults, and the body's arguments."""
    return types.Tuple([types.int64, types.int64, pointer_type, types.Tuple([*map(numba_type, _parameters(body))])])


def count_workers(launch: bytes) -> int:
    return struct.unpack_from("8xq", launch)[0]


@intrinsic
def _read_launch(_: Any, address: Any, body: Any) -> Any:
    launch = _launch_type(body.typing_key)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(launch).as_pointer()))

    return launch(address, body), emit


Faults = ctypes.c_float * 2
_OUT_OF_MEMORY, _STRAY_WRITE = range(2)
_body: Any = None  # Each kernel has a copy of `_run_workers` with its own.


def _run_workers(first: int, stop: int, address: int) -> None:
    items, workers, faults, arguments = _read_launch(address, _body)
    mode, arena = swap_float_mode(FLUSH_DENORMALS), new_arena()
    for worker in range(first, stop):
        given = (Share(worker, worker * items // workers, (worker + 1) * items // workers, arena), *arguments)
        try:
            _body(*given)
        except Exception:  # Only `zeros` raises.
            faults[_OUT_OF_MEMORY] = 1.0
        release(arena)
    if not is_intact(arena):
        faults[_STRAY_WRITE] = 1.0
    swap_float_mode(mode)


class _Recorded(threading.local):
    launches: list[Any] | None = None


_recorded = _Recorded()


@contextmanager
def recording() -> Iterator[list[Any]]:
    """Lists each kernel that this thread would launch, with its items and its arguments."""
    _recorded.launches = []
    try:
        yield _recorded.launches
    finally:
        _recorded.launches = None


class Kernel:
    """Made from `body(share, *arguments)`, whose annotations give the arguments' types.

    These may be int, bool, float, `Pointer` or `Tensor`, and named tuples of those. A pointer is given as a float32
    tensor on the CPU, an `Address` in one, or None. That of a `Map` may be a bfloat16 tensor.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self.name, self._layout = body, body.__name__, [*map(layout_of, _parameters(body))]
        self._pack = struct.Struct(struct_format(_launch_type(body))).pack

    @cached_property
    def compiled(self) -> Any:
        # Not a closure: Numba's key for one is its pickle, which depends on whether the source had a .pyc file.
        function = FunctionType(_run_workers.__code__, globals() | {"_body": self._body})
        # Numba itself would notice an edit only to this file, not to the functions that a kernel calls.
        function.__qualname__ = f"{self._body.__module__}.{self.name}.{weave_kernels.FINGERPRINT_AT_IMPORT}"
        is_ours = self._body.__module__.startswith(f"{weave_kernels.__name__}.")
        if is_ours and weave_kernels.fingerprint() == weave_kernels.FINGERPRINT_AT_IMPORT:
            with suppress(Exception):  # A damaged cache raises whatever its unpickling does.
                return _compile(cache=True)(function)
            with suppress(Exception):  # There may be nowhere to write one.
                FunctionCache(function).flush()
                return _compile(cache=True)(function)
        return _compile()(function)

    def __call__(self, items: int, *arguments: Any) -> None:
        """Shares `range(items)` among PyTorch's threads."""
        if _recorded.launches is not None:
            return _recorded.launches.append((self, items, arguments))
        faults, guarded = Faults(), guards.Guarded() if guards.ENABLED else None
        self.run(self.pack(items, ctypes.addressof(faults), arguments, guarded.locate if guarded else None), faults)
        if guarded:
            guarded.finish(self.name)

    def pack(self, items: int, faults: int, arguments: Sequence[Any], locate: Locate | None) -> bytes:
        workers = min(items, torch.get_num_threads())
        return self._pack(items, workers, faults, *to_words(self._layout, arguments, locate))

    def run(self, launch: bytes, faults: Any) -> None:
        if _parallel_for(0, count_workers(launch), 1, self.compiled.address, launch):
            raise RuntimeError(f"PyTorch could not run the kernel {self.name} on its threads")
        if faults[_OUT_OF_MEMORY]:
            raise MemoryError(f"the kernel {self.name} could not allocate its scratch memory")
        if faults[_STRAY_WRITE]:
            raise guards.StrayWriteError(f"the kernel {self.name} wrote outside its scratch memory")


def kernel(body: Callable[..., None]) -> Kernel:
    return Kernel(subroutine(body))
