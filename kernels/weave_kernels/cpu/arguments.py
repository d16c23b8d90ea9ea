"""Turns a kernel's arguments into the 64-bit words that it reads, by their annotations."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, get_type_hints

import torch
from numba.core import types
from torch import Tensor

from weave_kernels.cpu.guards import Guarded
from weave_kernels.cpu.memory import FLOAT, Address
from weave_kernels.cpu.simd import Pointer, pointer_type

_TYPES = {int: types.int64, bool: types.int64, float: types.float64, Pointer: pointer_type, Tensor: pointer_type}


@cache
def numba_type(annotation: Any) -> Any:
    if annotation in _TYPES:
        return _TYPES[annotation]
    return types.BaseTuple.from_types([numba_type(field) for field in get_type_hints(annotation).values()], annotation)


def struct_format(kind: Any) -> str:
    if isinstance(kind, types.BaseTuple):
        return "".join(map(struct_format, kind))
    return "d" if kind == types.float64 else "q"


class Packed:
    """A named tuple that has been turned into words once, for several launches."""

    __slots__ = ("kind", "value", "words")

    def __init__(self, value: Any) -> None:
        self.kind, self.value = numba_type(type(value)), value  # type: ignore[arg-type]
        self.words = to_words(self.kind, value)


packed: Callable[[Any], Any] = Packed  # It stands wherever its value does.


def _pointer(value: Tensor | Address | None, guarded: Guarded | None) -> int:
    if value is None:
        return 0
    x, offset = (value.owner, value.offset) if isinstance(value, Address) else (value, 0)
    if not (isinstance(x, Tensor) and x.dtype is torch.float32 and x.is_cpu):
        found = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"a kernel's pointer must be to a float32 tensor on the CPU, not to {found}")
    if guarded:
        return guarded.locate(value if isinstance(value, Address) else Address(x))
    return x.data_ptr() + FLOAT * offset


def to_words(kind: Any, values: Sequence[Any], guarded: Guarded | None = None) -> list[float]:
    words: list[float] = []
    for field, value in zip(_fields(kind), values, strict=True):
        if field is None:
            words.append(value)
        elif field is pointer_type:
            words.append(_pointer(value, guarded))
        elif type(value) is not Packed:
            words += to_words(field, value, guarded)
        elif value.kind is not field:
            raise TypeError(f"expected {field}, not {value.kind}")
        else:
            words += to_words(field, value.value, guarded) if guarded else value.words
    return words


@cache
def _fields(kind: Any) -> list[Any]:
    """None stands for a number."""
    return [None if isinstance(field, types.Number) else field for field in kind]
