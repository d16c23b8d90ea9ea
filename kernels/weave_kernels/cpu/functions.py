"""Elementary functions on vectors and quads. The polynomials are minimax fits, good to about 2e-7."""

from weave_kernels.cpu.simd import Vector, inline, lowest_bits_as_exponent

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453

# Adding this rounds to an integer, which lands in the lowest bits with a float's exponent bias of 127.
_ROUND = 1.5 * 2**23 + 127


@inline
def exp2(x: Vector) -> Vector:
    """Exactly 1 at 0, since a bias there would add up over a long memory; 0 and infinity beyond the range."""
    x = min(max(x, -127.0), 128.0)
    rounded = x + _ROUND
    f = x - (rounded - _ROUND)
    series = (((0.00134004365 * f + 0.00966637312) * f + 0.0555033318) * f + 0.24022349) * f + 0.693147196
    return (series * f + 1.0) * lowest_bits_as_exponent(rounded)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@inline
def softplus(x: Vector) -> Vector:
    """Keeps its relative accuracy for very negative x, where steps are tiny and memories long."""
    e = exp2(abs(x) * -LOG2_E)
    series = (((0.00523267623 * e - 0.0295051658) * e + 0.0782258306) * e - 0.136632352) * e + 0.191060015
    series = (((series * e - 0.248429807) * e + 0.333190966) * e - 0.499994931) * e + 0.99999997
    return max(x, 0.0) + series * e
