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
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.sigmoid`, which takes care of denormals."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    s = sigmoid(x)
    return s + x * s * (1.0 - s)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1.0 + tl.erf(x * 0.7071067811865476)) + 0.3989422804014327 * x * tl.exp2(x * x * (-0.5 * LOG2_E))


@triton.jit
def below(index: tl.tensor, count: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """`index < count`, for an index within blocks that cover `count`. Where they fit exactly, no mask is left."""
    return (index < count) | (count // block * block == count)
