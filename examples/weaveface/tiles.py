"""An image in overlapping pieces that the network can take in bounded memory."""

import math
from itertools import product
from typing import NamedTuple

from torch import Tensor

MOST_PIXELS = 8_300_000  # A 4K frame, and more than the largest view of the multi-scale test.
LONGEST_SIDE = 16384
MARGIN = 256  # Half of the largest face that must be whole in a tile.
SLACK = 32  # Two tiles disagree a little on a face's centre, and must not each leave it to the other.
STRIDE = 32  # Tiles start at multiples of this, so that their anchors lie where the whole image's would.


class Span(NamedTuple):
    """Along one axis: the pixels that a tile sees, and the centres of faces that it answers for."""

    pixels: slice
    low: float
    high: float

    def owns(self, centres: Tensor) -> Tensor:
        return (centres > self.low) & (centres < self.high)


def _step(length: int, count: int) -> int:
    return STRIDE * math.ceil((length - 2 * MARGIN) / count / STRIDE)


def _spans(length: int, count: int) -> list[Span]:
    if count == 1:
        return [Span(slice(0, length), -math.inf, math.inf)]
    step, spans = _step(length, count), []
    for start in range(0, length - 2 * MARGIN, step):
        stop = min(length, start + step + 2 * MARGIN)
        low = start + MARGIN - SLACK if start else -math.inf
        spans.append(Span(slice(start, stop), low, stop - MARGIN + SLACK if stop < length else math.inf))
    return spans


def plan_tiles(height: int, width: int) -> list[tuple[Span, Span]]:
    """The rows and columns of each tile: few, of about equal size, and just one if the image is within the limits."""
    lengths, sides, counts = (height, width), [height, width], [1, 1]
    while math.prod(sides) > MOST_PIXELS or max(sides) > LONGEST_SIDE:
        axis = sides.index(max(sides))
        counts[axis] += 1
        sides[axis] = _step(lengths[axis], counts[axis]) + 2 * MARGIN
    return list(product(_spans(height, counts[0]), _spans(width, counts[1])))
