"""Elementary functions on vectors and quads."""

import math

from weave_kernels.constants import EXP2_SERIES, GAUSS_REACH, GAUSS_TAIL_SERIES, LOG1P_SERIES, LOG2_E
from weave_kernels.cpu.simd import (
    LANES,
    Vector,
    if_at_least,
    inline,
    lowest_bits_as_exponent,
    nearest_integer,
    splat,
    times_power_of_two,
)

# Adding this rounds to an integer, which lands in the lowest bits with a float's exponent bias of 127.
_ROUND = 1.5 * 2**23 + 127
_GAUSS_PEAK = 1 / math.sqrt(2 * math.pi)


@inline
def _polynomial(x: Vector, series: tuple[float, ...]) -> Vector:
    total = series[0] * x + series[1]
    for index in range(2, len(series)):
        total = total * x + series[index]
    return total


@inline
def _exp2_near_zero(x: Vector) -> Vector:
    """Exactly 1 at 0, since a bias there would add up over a long memory."""
    return _polynomial(x, EXP2_SERIES) * x + 1.0


@inline
def _exp2_by_scaling(x: Vector) -> Vector:
    whole = nearest_integer(x)
    return times_power_of_two(_exp2_near_zero(x - whole), whole)


@inline
def _exp2_by_bits(x: Vector) -> Vector:
    x = min(max(x, -127.0), 128.0)
    rounded = x + _ROUND
    return _exp2_near_zero(x - (rounded - _ROUND)) * lowest_bits_as_exponent(rounded)


# Both give 0 and infinity beyond the range.
exp2 = _exp2_by_scaling if LANES == 16 else _exp2_by_bits


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@inline
def softplus(x: Vector) -> Vector:
    """Keeps its relative accuracy for very negative x, where steps are tiny and memories long."""
    e = exp2(abs(x) * -LOG2_E)
    return max(x, 0.0) + _polynomial(e, LOG1P_SERIES) * e


@inline
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp2(x * -LOG2_E))


@inline
def silu_slope(x: Vector) -> Vector:
    s = sigmoid(x)
    return s + x * s * (1.0 - s)


@inline
def gelu(x: Vector) -> Vector:
    distance = min(abs(x), GAUSS_REACH)
    return max(x, 0.0) - distance * exp2(_polynomial(distance, GAUSS_TAIL_SERIES))


@inline
def gelu_slope(x: Vector) -> Vector:
    distance = min(abs(x), GAUSS_REACH)
    density = _GAUSS_PEAK * exp2(distance * distance * (-0.5 * LOG2_E))
    on_the_left = exp2(_polynomial(distance, GAUSS_TAIL_SERIES)) - distance * density
    return if_at_least(x, splat(0.0), 1.0 - on_the_left, on_the_left)
