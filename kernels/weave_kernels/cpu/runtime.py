"""What a kernel's thread needs from the system: scratch memory, and a floating-point mode."""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types

from weave_kernels.cpu.simd import INT32, INT64, PointerType, call, instruction, pointer_type

# A decaying state spends long among the denormals, each of which costs some processors a hundred cycles.
FLUSH_DENORMALS = 0x9FC0

_IS_X86 = binding.get_process_triple().startswith("x86_64")
_LINE = 64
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


def _link(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, _BYTES.as_pointer())


@instruction(pointer_type)
def new_arena(builder: Any) -> Any:
    """The head of a list of blocks, each of which starts with the address of the next."""
    return builder.bitcast(cgutils.alloca_once_value(builder, _BYTES(None)), _FLOATS)


@instruction(pointer_type, PointerType, types.Integer)
def zeros(builder: Any, arena: Any, count: Any) -> Any:
    """`count` zeros from the start of a cache line, until the arena is released. For tiles, not for whole maps."""
    block = call(builder, "calloc", _BYTES, builder.add(count, INT64(_LINE)), INT64(4))
    builder.store(builder.load(_link(builder, arena)), _link(builder, block))
    builder.store(block, _link(builder, arena))
    next_line = builder.and_(builder.add(builder.ptrtoint(block, INT64), INT64(_LINE)), INT64(-_LINE))
    return builder.inttoptr(next_line, _FLOATS)


@instruction(types.none, PointerType)
def release(builder: Any, arena: Any) -> None:
    test, free, done = (builder.append_basic_block(name) for name in ("test", "free", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    block = builder.load(_link(builder, arena))
    builder.cbranch(cgutils.is_null(builder, block), done, free)
    builder.position_at_end(free)
    builder.store(builder.load(_link(builder, block)), _link(builder, arena))
    call(builder, "free", ir.VoidType(), block)
    builder.branch(test)
    builder.position_at_end(done)
