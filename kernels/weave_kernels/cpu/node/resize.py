"""The neighbour's value at a pixel of the node's own level, and its gradient."""

import math

from numba import float32

from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.node.description import Node
from weave_kernels.cpu.simd import LANES, Pointer, Vector, if_at_least, inline, splat, subroutine
from weave_kernels.cpu.tiles import add_some, load_some, store_some


@inline
def _taps(index: int, size: int, source_size: int) -> tuple[int, int, float]:
    """Two positions and the weight of the second, rounded as PyTorch rounds them."""
    position = max(float32(source_size) / float32(size) * (float32(index) + float32(0.5)) - float32(0.5), float32(0))
    low = min(int(position), source_size - 1)
    return low, min(low + 1, source_size - 1), position - float32(low)


@inline
def _corners(node: Node, y: int, x: int) -> tuple[tuple[int, float], ...]:
    top, bottom, down = _taps(y, node.height, node.neighbour_height)
    left, right, across = _taps(x, node.width, node.neighbour_width)
    top, bottom, one = top * node.neighbour_width, bottom * node.neighbour_width, float32(1)
    return (
        (top + left, (one - down) * (one - across)), (top + right, (one - down) * across),
        (bottom + left, down * (one - across)), (bottom + right, down * across),
    )  # fmt: skip


@inline
def _window(node: Node, y: int, x: int) -> tuple[int, int]:
    """Where a pixel's 3x3 window starts, perhaps in the padding."""
    return 2 * y - (2 * node.height + 1 - node.neighbour_height) // 2, 2 * x - (
        2 * node.width + 1 - node.neighbour_width
    ) // 2


@inline
def _tap(node: Node, image: Pointer, y: int, x: int, channel: int) -> tuple[Vector, int]:
    """The value and its offset; in the padding, zeros and -1."""
    if (y < 0) | (y >= node.neighbour_height) | (x < 0) | (x >= node.neighbour_width):
        return splat(0.0), -1
    offset = (y * node.neighbour_width + x) * node.channels + channel
    return load_some(image, offset, node.channels - channel), offset


@inline
def _maximum(node: Node, image: Pointer, top: int, left: int, channel: int) -> Vector:
    highest, nans = splat(-math.inf), splat(0.0)
    for tap in range(9):
        value, _ = _tap(node, image, top + tap // 3, left + tap % 3, channel)
        highest, nans = max(highest, value), nans + min(abs(value), 0.0)  # `max` would drop a NaN in `value`.
    return highest + nans


@inline
def _image_size(node: Node) -> int:
    return node.neighbour_height * node.neighbour_width * node.channels


@subroutine
def read_resized(target: Pointer, pitch: int, node: Node, neighbour: Pointer, first: int, count: int) -> None:
    """Pixels `first` to `first + count`, into padded rows."""
    row, x = divmod(first, node.width)
    batch, y = divmod(row, node.height)
    for index in range(count):
        image, out = neighbour + batch * _image_size(node), target + index * pitch
        if node.pools:
            top, left = _window(node, y, x)
            for channel in range(0, node.channels, LANES):
                out[channel] = _maximum(node, image, top, left, channel)
        else:
            corners = _corners(node, y, x)
            for channel in range(0, node.channels, LANES):
                total = splat(0.0)
                for pixel, weight in corners:
                    total += weight * load_some(image, pixel * node.channels + channel, node.channels - channel)
                out[channel] = total
        x += 1
        if x == node.width:
            x, y = 0, y + 1
            if y == node.height:
                y, batch = 0, batch + 1


@inline
def _clear_ahead(node: Node, dimage: Pointer, y: int, start: int) -> int:
    """Zeroes from `start` through all that row `y` adds to, just before it is needed. Gives the next start."""
    last = _window(node, y, 0)[0] + 2 if node.pools else _taps(y, node.height, node.neighbour_height)[1]
    rows = node.neighbour_height if y == node.height - 1 else min(last + 1, node.neighbour_height)
    stop = rows * node.neighbour_width * node.channels
    for offset in range(start, stop, LANES):
        store_some(dimage, offset, stop - offset, splat(0.0))
    return stop


@kernel
def resize_back(share: Share, node: Node, neighbour: Pointer, dresized: Pointer, dneighbour: Pointer) -> None:
    """An item is a whole image, so that no two workers add to one pixel."""
    cleared = 0
    for row in range(share.first * node.height, share.stop * node.height):
        batch, y = divmod(row, node.height)
        image, dimage = neighbour + batch * _image_size(node), dneighbour + batch * _image_size(node)
        cleared = _clear_ahead(node, dimage, y, cleared if y else 0)
        for x in range(node.width):
            corners, (top, left) = _corners(node, y, x), _window(node, y, x)
            for channel in range(0, node.channels, LANES):
                count = node.channels - channel
                d = load_some(dresized, (row * node.width + x) * node.channels + channel, count)
                if not node.pools:
                    for pixel, weight in corners:
                        add_some(dimage, pixel * node.channels + channel, count, weight * d)
                    continue
                highest = _maximum(node, image, top, left, channel)
                for tap in range(9):  # The first of equal maxima takes it all, as in PyTorch.
                    value, offset = _tap(node, image, top + tap // 3, left + tap % 3, channel)
                    if offset >= 0:
                        add_some(dimage, offset, count, if_at_least(value, highest, d, splat(0.0)))
                    d = if_at_least(value, highest, splat(0.0), d)
