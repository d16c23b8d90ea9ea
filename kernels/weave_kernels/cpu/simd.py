"""Float32 SIMD vectors and raw pointers for Numba.

LLVM's loop vectoriser gives up on recurrences and on pointers that may alias, so the kernels spell their vectors out.
A vector is `LANES` wide; a quad is four of them side by side, whose instructions interleave and hide each other's
latency. Arithmetic repeats the narrower operand, and may fuse a multiply with an add but keeps NaNs and the order.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

Vector = Any
Quad = Any
Pointer = Any

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8
QUAD = 4 * LANES
FLOATS_PER_LINE = 16

_FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)

inline = register_jitable(forceinline=True, error_model="numpy", _nrt=False)
subroutine = register_jitable(error_model="numpy", _nrt=False)


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"weave_vector{lanes}")
        self.lanes = lanes


class PointerType(types.Type):
    def __init__(self) -> None:
        super().__init__("weave_pointer")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, _FLOAT.as_pointer())


pointer_type, vector_type, quad_type = PointerType(), VectorType(LANES), VectorType(QUAD)


def _define(function: Any, parameters: tuple[type, ...], result: Any, emit: Callable[..., Any]) -> None:
    """Makes `function` callable in kernels. `result` is a type, or None for the widest vector among the arguments."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            if len(arguments) != len(parameters) or not all(map(isinstance, arguments, parameters)):
                return None
            return (result or max(arguments, key=lambda x: getattr(x, "lanes", 0)))(*arguments)

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, *parameters)
    def lower(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        def canonical(value: Any, given: Any, declared: type) -> Any:
            if isinstance(given, types.Number):
                value = context.cast(builder, value, given, types.int64 if declared is types.Integer else types.float32)
            return _widen(builder, value, signature.return_type.lanes) if result is None else value

        output = emit(builder, *map(canonical, values, signature.args, parameters))
        return context.get_dummy_value() if result is types.none else output


def instruction(result: Any, *parameters: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns a function that emits LLVM code, given a builder and the arguments, into one that kernels can call."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        _define(emit, parameters, result, emit)
        return emit

    return register


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(order)), order))


def _widen(builder: Any, x: Any, lanes: int) -> Any:
    if not isinstance(x.type, ir.VectorType):
        x = builder.insert_element(ir.Constant(ir.VectorType(x.type, 1), None), x, INT32(0))
    return x if x.type.count == lanes else shuffle(builder, x, x, (lane % x.type.count for lane in range(lanes)))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _binary(functions: Iterable[Any], emit: Callable[..., Any]) -> None:
    for function in functions:
        for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            _define(function, operands, None, emit)


def _larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", y, x), y, x)


_binary((operator.add, operator.iadd), lambda builder, x, y: builder.fadd(x, y, flags=["contract"]))
_binary((operator.sub, operator.isub), lambda builder, x, y: builder.fsub(x, y, flags=["contract"]))
_binary((operator.mul, operator.imul), lambda builder, x, y: builder.fmul(x, y, flags=["contract"]))
_binary((operator.truediv,), lambda builder, x, y: builder.fdiv(x, y))
# As in Python, a NaN in the first operand comes through.
_binary((max,), _larger)
_binary((min,), lambda builder, x, y: builder.select(builder.fcmp_ordered("<", y, x), y, x))
_define(operator.neg, (VectorType,), None, lambda builder, x: builder.fneg(x))
_define(abs, (VectorType,), None, lambda builder, x: call(builder, f"llvm.fabs.v{x.type.count}f32", x.type, x))


@instruction(None, VectorType)
def sqrt(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.sqrt.v{x.type.count}f32", x.type, x)


@instruction(None, VectorType, VectorType, VectorType, VectorType)
def if_at_least(builder: Any, x: Any, threshold: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_unordered(">=", x, threshold), then, otherwise)


@instruction(None, VectorType)
def lowest_bits_as_exponent(builder: Any, x: Any) -> Any:
    integers = builder.bitcast(x, ir.VectorType(INT32, x.type.count))
    return builder.bitcast(builder.shl(integers, ir.Constant(integers.type, 23)), x.type)


@instruction(None, VectorType)
def nearest_integer(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.roundeven.v{x.type.count}f32", x.type, x)


@instruction(None, VectorType)
def floor(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.floor.v{x.type.count}f32", x.type, x)


@instruction(None, VectorType, VectorType)
def times_power_of_two(builder: Any, x: Any, exponent: Any) -> Any:
    """AVX-512 only. An infinite exponent gives 0 or infinity, even where `x` is NaN."""
    every_lane, current_rounding, parts = ir.IntType(16)(-1), INT32(4), []
    for start in range(0, x.type.count, LANES):
        a, b = (shuffle(builder, each, each, range(start, start + LANES)) for each in (x, exponent))
        parts.append(call(builder, "llvm.x86.avx512.mask.scalef.ps.512", a.type, a, b, a, every_lane, current_rounding))
    while len(parts) > 1:
        parts = [join(builder, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [INT64(offset) if isinstance(offset, int) else offset], inbounds=True)


def _load(builder: Any, pointer: Any, lanes: int = LANES) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(_FLOAT, lanes).as_pointer()), align=4)


def _store(builder: Any, pointer: Any, x: Any) -> None:
    builder.store(x, builder.bitcast(pointer, x.type.as_pointer()), align=4)


for _add in (operator.add, operator.iadd):
    _define(_add, (PointerType, types.Integer), pointer_type, _at)
_define(operator.getitem, (PointerType, types.Integer), types.float32, lambda b, p, i: b.load(_at(b, p, i)))
for _value in (VectorType, types.Number):
    _define(
        operator.setitem,
        (PointerType, types.Integer, _value),
        types.none,
        lambda b, p, i, x: _store(b, _at(b, p, i), x),
    )


@instruction(vector_type, PointerType, types.Integer)
def load(builder: Any, pointer: Any, offset: Any) -> Any:
    """The vector at `pointer[offset:]`. To store one, assign it to `pointer[offset]`."""
    return _load(builder, _at(builder, pointer, offset))


def _lanes_below(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(INT32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, _widen(builder, builder.trunc(count, INT32), LANES))


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}.p0"


def masked_load(builder: Any, address: Any, count: Any) -> Any:
    kind, lanes = address.type.pointee, _lanes_below(builder, count)
    return call(builder, f"llvm.masked.load.{_suffix(kind)}", kind, address, INT32(2), lanes, kind(None))


def masked_store(builder: Any, address: Any, count: Any, x: Any) -> None:
    lanes = _lanes_below(builder, count)
    call(builder, f"llvm.masked.store.{_suffix(x.type)}", ir.VoidType(), x, address, INT32(2), lanes)


@instruction(vector_type, PointerType, types.Integer, types.Integer)
def load_masked(builder: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """The first `count` lanes, and zeros for the rest, whose memory is not touched."""
    kind = ir.VectorType(_FLOAT, LANES)
    return masked_load(builder, builder.bitcast(_at(builder, pointer, offset), kind.as_pointer()), count)


@instruction(types.none, PointerType, types.Integer, types.Integer, VectorType)
def store_masked(builder: Any, pointer: Any, offset: Any, count: Any, x: Any) -> None:
    masked_store(builder, builder.bitcast(_at(builder, pointer, offset), x.type.as_pointer()), count, x)


@instruction(quad_type, PointerType, types.Integer)
def load_quad(builder: Any, pointer: Any, offset: Any) -> Any:
    return _load(builder, _at(builder, pointer, offset), QUAD)


@instruction(VectorType(4), PointerType, types.Integer)
def load_four(builder: Any, pointer: Any, offset: Any) -> Any:
    return _load(builder, _at(builder, pointer, offset), 4)


@instruction(VectorType(2 * LANES), PointerType, types.Integer)
def load_pair(builder: Any, pointer: Any, offset: Any) -> Any:
    return _load(builder, _at(builder, pointer, offset), 2 * LANES)


@instruction(vector_type, types.Number)
def splat(builder: Any, x: Any) -> Any:
    return _widen(builder, x, LANES)


@instruction(quad_type, types.Number)
def splat_quad(builder: Any, x: Any) -> Any:
    return _widen(builder, x, QUAD)


def join(builder: Any, first: Any, second: Any) -> Any:
    return shuffle(builder, first, second, range(2 * first.type.count))


@instruction(quad_type, PointerType, types.Integer)
def spread(builder: Any, pointer: Any, offset: Any) -> Any:
    """Four consecutive floats, each filling one vector of a quad."""
    start = _at(builder, pointer, offset)
    a, b, c, d = (_widen(builder, builder.load(_at(builder, start, index)), LANES) for index in range(4))
    return join(builder, join(builder, a, b), join(builder, c, d))


@instruction(vector_type, VectorType, VectorType, VectorType)
def add_products(builder: Any, total: Any, x: Any, y: Any) -> Any:
    """`total` plus the four vectors of the product of two quads."""
    for start in range(0, QUAD, LANES):
        factors = (shuffle(builder, quad, quad, range(start, start + LANES)) for quad in (x, y))
        total = builder.fadd(total, builder.fmul(*factors, flags=["contract"]), flags=["contract"])
    return total


def _even_and_odd(builder: Any, first: Any, second: Any) -> list[Any]:
    return [shuffle(builder, first, second, range(parity, 2 * LANES, 2)) for parity in (0, 1)]


def _reduce_rows(builder: Any, block: Any, combine: Callable[..., Any]) -> Any:
    rows = [_load(builder, _at(builder, block, row * LANES)) for row in range(LANES)]
    while len(rows) > 1:
        rows = [combine(builder, *_even_and_odd(builder, *pair)) for pair in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


@instruction(vector_type, PointerType)
def row_sums(builder: Any, block: Any) -> Any:
    """The sum of each of `LANES` consecutive vectors."""
    return _reduce_rows(builder, block, ir.IRBuilder.fadd)


@instruction(vector_type, PointerType)
def row_maxima(builder: Any, block: Any) -> Any:
    """As `row_sums`. It may drop a NaN."""
    return _reduce_rows(builder, block, _larger)


@instruction(types.none, PointerType, types.Integer, PointerType, types.Integer)
def transpose_block(builder: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> None:
    """Transposes `LANES` x `LANES` floats."""
    rows = [_load(builder, _at(builder, source, builder.mul(source_pitch, INT64(row)))) for row in range(LANES)]
    for _ in range(LANES.bit_length() - 1):
        halves = [_even_and_odd(builder, *pair) for pair in zip(rows[::2], rows[1::2], strict=True)]
        rows = [even for even, _ in halves] + [odd for _, odd in halves]
    for row, x in enumerate(rows):
        _store(builder, _at(builder, target, builder.mul(target_pitch, INT64(row))), x)


@instruction(types.none, PointerType, types.Integer)
def prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    """Asks for a line in the second-level cache. The address need not be valid."""
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))
