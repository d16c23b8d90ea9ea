"""How a warp holds 32 channels of up to 16 states, and sums over either.

The lanes form teams, with a lane for every four states. A lane holds its four states of each of its team's channels,
as a tuple of `[32, 4]` slices. Slice j is of the channel of lane `lane ^ j`, so a sum over the states takes one shuffle
a slice and no selection, and most of a sum over the channels stays within a thread.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(32)
STATES_IN_A_LANE = tl.constexpr(4)


@triton.jit
def _from_lane(x: tl.tensor, flipped: tl.constexpr) -> tl.tensor:
    return tl.gather(x, tl.arange(0, LANES) ^ flipped, 0)


@triton.jit
def own_states(team: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, LANES) % team * STATES_IN_A_LANE)[:, None] + tl.arange(0, STATES_IN_A_LANE)[None, :]


@triton.jit
def spread(x: tl.tensor, team: tl.constexpr) -> tl.tuple:
    """From a value for each lane's own channel to one for each slice."""
    slices = (x[:, None],)
    for j in tl.static_range(1, team):
        slices += (_from_lane(x, j)[:, None],)
    return slices


@triton.jit
def _columns(x: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(x, (LANES, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _in_lane(x: tl.tensor) -> tl.tensor:
    """In a chain, unlike `tl.sum`, so that every addition fuses with a product."""
    first, second, third, fourth = _columns(x)
    return first + second + third + fourth


@triton.jit
def over_states(slices: tl.tuple) -> tl.tensor:
    """The sum for each lane's own channel."""
    total = _in_lane(slices[0])
    for j in tl.static_range(1, len(slices)):
        total += _from_lane(_in_lane(slices[j]), j)
    return total


@triton.jit
def _halve(first: tl.tensor, second: tl.tensor, bit: tl.constexpr) -> tl.tensor:
    """Lanes without `bit` get a sum of two firsts, and the others one of two seconds."""
    is_upper = (tl.arange(0, LANES) & bit) != 0
    return tl.where(is_upper, second, first) + _from_lane(tl.where(is_upper, first, second), bit)


@triton.jit
def over_channels(slices: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """The weighted sum for the state that `summed_state` gives each lane."""
    partial = slices[0] * weights[0]
    for j in tl.static_range(1, len(slices)):
        partial += slices[j] * weights[j]
    first, second, third, fourth = _columns(partial)
    total = _halve(_halve(first, second, 16), _halve(third, fourth, 16), 8)
    for level in tl.static_range(3):
        if 4 >> level >= len(slices):
            total += _from_lane(total, 4 >> level)
    return total


@triton.jit
def summed_state(team: tl.constexpr) -> tl.tuple:
    """Each lane's state after `over_channels`, and whether it is the first lane to hold that."""
    lane = tl.arange(0, LANES)
    return lane % team * STATES_IN_A_LANE + lane // 16 + lane // 8 % 2 * 2, lane % 8 < team
