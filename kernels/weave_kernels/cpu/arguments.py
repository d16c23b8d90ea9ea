"""Turns a kernel's arguments into the 64-bit words that it reads, by their annotations."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, get_type_hints

import torch
from numba.core import types
from torch import Tensor

from weave_kernels.cpu.memory import FLOAT, Address
from weave_kernels.cpu.simd import Pointer, pointer_type

_TYPES = {int: types.int64, bool: types.int64, float: types.float64, Pointer: pointer_type, Tensor: pointer_type}

Locate = Callable[[Tensor, tuple[int, int] | None], int]  # In place of a tensor's address, given the span that is used.


def numba_type(annotation: Any) -> Any:
    if annotation in _TYPES:
        return _TYPES[annotation]
    return types.BaseTuple.from_types([numba_type(field) for field in get_type_hints(annotation).values()], annotation)


def struct_format(kind: Any) -> str:
    if isinstance(kind, types.BaseTuple):
        return "".join(map(struct_format, kind))
    return "d" if kind == types.float64 else "q"


@cache
def layout_of(annotation: Any) -> Any:
    """None for a number, its dtypes for a pointer, and a list for a named tuple. Numba's own types are slow to walk.

    A pointer is to float32, unless its named tuple has a method `dtypes`.
    """
    if annotation in _TYPES:
        return (torch.float32,) if _TYPES[annotation] is pointer_type else None
    fields = map(layout_of, get_type_hints(annotation).values())
    return [
        annotation.dtypes() if type(field) is tuple and hasattr(annotation, "dtypes") else field for field in fields
    ]


class Packed:
    """A named tuple that has been turned into words once, for several launches."""

    __slots__ = ("layout", "value", "words")

    def __init__(self, value: Any) -> None:
        self.layout, self.value = layout_of(value.__class__), value
        self.words = to_words(self.layout, value)


packed: Callable[[Any], Any] = Packed  # It stands wherever its value does.


def to_words(layout: list[Any], values: Sequence[Any], locate: Locate | None = None) -> list[float]:
    words: list[float] = []
    for field, value in zip(layout, values, strict=True):
        if field is None:
            words.append(value)
        elif type(field) is list:
            if type(value) is not Packed:
                words += to_words(field, value, locate)
            elif value.layout is field:
                words += to_words(field, value.value, locate) if locate else value.words
            else:
                raise TypeError(f"a {type(value.value).__name__} is not what the kernel takes there")
        elif value is None:
            words.append(0)
        else:
            x, offset, span = (value.owner, value.offset, value.span) if type(value) is Address else (value, 0, None)
            if getattr(x, "dtype", None) not in field or not x.is_cpu:
                found = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
                raise TypeError(f"a kernel's pointer must be to a tensor of {field} on the CPU, not to {found}")
            words.append((locate(x, span) if locate else x.data_ptr()) + FLOAT * offset)
    return words
