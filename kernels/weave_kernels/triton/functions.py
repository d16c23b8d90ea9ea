"""Elementary functions."""

import triton
import triton.language as tl

from weave_kernels import constants

LOG2_E = tl.constexpr(constants.LOG2_E)
_LOG1P_SERIES = tl.constexpr(constants.LOG1P_SERIES)
_LOG1P_TERMS = tl.constexpr(len(constants.LOG1P_SERIES))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """A series keeps the digits of tiny steps, and leaves the busy exponential unit to the decays."""
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    series = _LOG1P_SERIES[0] * e
    for index in tl.static_range(1, _LOG1P_TERMS):
        series = (series + _LOG1P_SERIES[index]) * e
    return tl.maximum(x, 0.0) + series


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    s = tl.sigmoid(x)
    return s + x * s * (1.0 - s)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
