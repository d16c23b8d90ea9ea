"""A table is a named tuple of tensors, each annotated with a function from a layer's sizes to its shape."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, get_type_hints

import torch

_SHAPES: dict[type, list[Callable[[Any], tuple[int, ...]]]] = {}


def table[Table: tuple](kind: type[Table]) -> type[Table]:
    _SHAPES[kind] = [hint.__metadata__[0] for hint in get_type_hints(kind, include_extras=True).values()]
    return kind


def misfit(tensors: Any, sizes: Any) -> str | None:
    """Names the first tensor whose shape is not the table's."""
    if not torch.compiler.is_compiling() and [x.shape for x in tensors] == _shapes(tensors.__class__, sizes):
        return None
    for name, x, shape in zip(tensors._fields, tensors, _SHAPES[type(tensors)], strict=True):
        if x.shape != shape(sizes):
            return f"{name} must have shape {list(shape(sizes))}, not {list(x.shape)}"
    return None


@lru_cache
def _shapes(kind: Any, sizes: Any) -> list[tuple[int, ...]]:
    return [shape(sizes) for shape in _SHAPES[kind]]


def counts_of(kind: Any, sizes: Any) -> list[int]:
    return [prod(shape) for shape in _shapes(kind, sizes)]


def conforming[Table: tuple](tensors: Table, sizes: Any) -> Table:
    """Contiguous, and of the table's shapes: kernels read raw memory."""
    if [x.shape for x in tensors] != _shapes(tensors.__class__, sizes):
        raise ValueError(misfit(tensors, sizes))
    return type(tensors)(*[x.contiguous() for x in tensors])
