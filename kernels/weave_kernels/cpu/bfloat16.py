"""Instructions for bfloat16. Two such numbers that share a float's 32 bits are a couple."""

from typing import Any

from llvmlite import ir
from numba.core import types

from weave_kernels.cpu.simd import (
    FEATURES,
    INT32,
    LANES,
    PointerType,
    VectorType,
    call,
    instruction,
    join,
    masked_load,
    masked_store,
    shuffle,
    vector_type,
)

CAN_MULTIPLY = LANES == 16 and "+avx512bf16" in FEATURES  # Only then are there couples.

_FLOATS, _WORDS, _HALVES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), INT32, ir.IntType(16)))
_NAN = 0x7FC0


def _at(builder: Any, pointer: Any, offset: Any) -> Any:
    start = builder.gep(builder.bitcast(pointer, _HALVES.element.as_pointer()), [offset])
    return builder.bitcast(start, _HALVES.as_pointer())


def _widened(builder: Any, halves: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(halves, _WORDS), _WORDS(16)), _FLOATS)


def _rounded(builder: Any, x: Any) -> Any:
    """To the nearest, and a tie to the even one, on any processor."""
    bits = builder.bitcast(x, _WORDS)
    carry = builder.add(builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1)), _WORDS(0x7FFF))
    upper = builder.lshr(builder.add(bits, carry), _WORDS(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", x, x), _WORDS(_NAN), upper), _HALVES)


@instruction(vector_type, PointerType, types.Integer, types.Integer)
def load_halves(builder: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """As `load_masked`. The offset counts bfloat16 numbers."""
    return _widened(builder, masked_load(builder, _at(builder, pointer, offset), count))


@instruction(types.none, PointerType, types.Integer, types.Integer, VectorType)
def store_halves(builder: Any, pointer: Any, offset: Any, count: Any, x: Any) -> None:
    masked_store(builder, _at(builder, pointer, offset), count, _rounded(builder, x))


def _in_a_row(builder: Any, first: Any, second: Any) -> Any:
    return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_HALVES.element, 32), second, first)


@instruction(vector_type, VectorType, VectorType)
def couple_along(builder: Any, first: Any, second: Any) -> Any:
    """Each lane with the next one, through both vectors."""
    return builder.bitcast(_in_a_row(builder, first, second), _FLOATS)


@instruction(vector_type, VectorType, VectorType)
def couple_across(builder: Any, first: Any, second: Any) -> Any:
    """Each lane with the same one of the other vector."""
    row, order = _in_a_row(builder, first, second), (lane + side for lane in range(LANES) for side in (0, LANES))
    return builder.bitcast(shuffle(builder, row, row, order), _FLOATS)


@instruction(None, VectorType, types.Number, VectorType)
def add_couple_products(builder: Any, total: Any, x: Any, y: Any) -> Any:
    """`total` plus both products of two couples, in each lane of a vector or a pair of them."""
    parts = []
    for start in range(0, total.type.count, LANES):
        part, *factors = (shuffle(builder, each, each, range(start, start + LANES)) for each in (total, x, y))
        words = [builder.bitcast(factor, _WORDS) for factor in factors]
        parts.append(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, part, *words))
    return parts[0] if len(parts) == 1 else join(builder, *parts)
