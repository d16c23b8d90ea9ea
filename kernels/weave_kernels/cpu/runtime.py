"""What a kernel's thread needs from the system: scratch memory, and a floating-point mode."""

import math
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types

from weave_kernels.cpu.memory import FLOAT
from weave_kernels.cpu.simd import (
    FLOATS_PER_LINE,
    INT32,
    INT64,
    Pointer,
    PointerType,
    call,
    inline,
    instruction,
    pointer_type,
    subroutine,
)

# A decaying state spends long among the denormals, each of which costs some processors a hundred cycles.
FLUSH_DENORMALS = 0x9FC0

_IS_X86 = binding.get_process_triple().startswith("x86_64")
_LINE = FLOATS_PER_LINE
_BYTES = cgutils.voidptr_t
_FLOATS = ir.FloatType().as_pointer()


@instruction(types.int64, types.Integer)
def swap_float_mode(builder: Any, mode: Any) -> Any:
    """Sets this thread's MXCSR register and returns its old value. Other processors need no such switch."""
    if not _IS_X86:
        return mode
    old, new = cgutils.alloca_once(builder, INT32), cgutils.alloca_once_value(builder, builder.trunc(mode, INT32))
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(old, _BYTES))
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(new, _BYTES))
    return builder.zext(builder.load(old), INT64)


# An arena is a list of blocks. Each is a line with its header, a line of NaNs, the floats, and another line of NaNs.
# These are the 64-bit words of a header. The arena itself has the first, and then a count of overwritten NaNs.
_NEXT, _ALLOCATION, _COUNT = range(3)
_DAMAGE = 1


@instruction(types.int64, PointerType, types.Integer)
def _word(builder: Any, header: Any, index: Any) -> Any:
    return builder.load(builder.gep(builder.bitcast(header, INT64.as_pointer()), [index]))


@instruction(types.none, PointerType, types.Integer, types.Integer)
def _set_word(builder: Any, header: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(builder.bitcast(header, INT64.as_pointer()), [index]))


@instruction(pointer_type, types.Integer)
def _at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _FLOATS)


@instruction(types.int64, types.Integer)
def _allocate(builder: Any, floats: Any) -> Any:
    return builder.ptrtoint(call(builder, "calloc", _BYTES, floats, INT64(FLOAT)), INT64)


@instruction(types.none, types.Integer)
def _free(builder: Any, address: Any) -> None:
    call(builder, "free", ir.VoidType(), builder.inttoptr(address, _BYTES))


@instruction(pointer_type)
def new_arena(builder: Any) -> Any:
    return builder.bitcast(cgutils.alloca_once_value(builder, ir.ArrayType(INT64, 2)(None)), _FLOATS)


@subroutine
def zeros(arena: Pointer, count: int) -> Pointer:
    """`count` zeros from the start of a cache line, until the arena is released. For tiles, not for whole maps."""
    allocation = _allocate(count + 4 * _LINE)
    if allocation == 0:
        raise MemoryError
    start = (allocation + FLOAT * _LINE) & -(FLOAT * _LINE)
    header = _at(start)
    _set_word(header, _NEXT, _word(arena, _NEXT))
    _set_word(header, _ALLOCATION, allocation)
    _set_word(header, _COUNT, count)
    _set_word(arena, _NEXT, start)
    for index in range(_LINE):
        header[_LINE + index] = header[2 * _LINE + count + index] = math.nan
    return header + 2 * _LINE


@subroutine
def release(arena: Pointer) -> None:
    while _word(arena, _NEXT):
        header, damage = _at(_word(arena, _NEXT)), _word(arena, _DAMAGE)
        for zone in (header + _LINE, header + (2 * _LINE + _word(header, _COUNT))):
            for index in range(_LINE):
                damage += not math.isnan(zone[index])
        _set_word(arena, _DAMAGE, damage)
        _set_word(arena, _NEXT, _word(header, _NEXT))
        _free(_word(header, _ALLOCATION))


@inline
def is_intact(arena: Pointer) -> bool:
    """Whether the NaNs around every released block were still there."""
    return _word(arena, _DAMAGE) == 0
