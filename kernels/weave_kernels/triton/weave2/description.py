"""What the kernels of a WMF2 node are compiled for, and how they count.

A cell is 2x2 pixels, and two tokens: one for each level. A chunk is `CHUNK` tokens of one image. Planes of tokens have
whole chunks, with zeros in the tokens that fill an image's last one, so only pixels need a mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weave_kernels.interface import WEAVE2_GPU_CHUNK, WIDEST_VECTOR

CHUNK, CELLS = tl.constexpr(WEAVE2_GPU_CHUNK), tl.constexpr(WEAVE2_GPU_CHUNK // 2)
NARROW = tl.constexpr(WIDEST_VECTOR)  # The block of a head's channels, of states, and of heads.

kernel = triton.jit(
    do_not_specialize=["pixels", "height", "width", "source_height", "source_width", "programs", "chunks", "per_image"]
)


class Shape(NamedTuple):
    """Each field is a `tl.constexpr`. A kernel has a shape for each kind of row that it works on."""

    rows: Any
    precision: Any
    channels: Any
    scanned: Any
    heads: Any
    head_width: Any
    states: Any
    content: Any  # The columns of a projected token ahead of its steps: u, the gate, B and C.
    epsilon: Any


@triton.jit
def rows_of(chunk: tl.tensor, shape: Shape) -> tl.tensor:
    """A chunk's tokens, or its cells."""
    return tl.arange(0, shape.rows)[:, None] + chunk * shape.rows


@triton.jit
def corners(chunk: tl.tensor, per_image: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """A chunk's pixels, one corner of all cells after another: pixel, whether it exists, its share of its cell."""
    row, image = tl.arange(0, 4 * CELLS)[:, None], chunk // per_image
    cell, columns = (chunk - image * per_image) * CELLS + row % CELLS, (width + 1) // 2
    line = (cell.to(tl.uint32) // columns.to(tl.uint32)).to(tl.int32)
    top, left = 2 * line, 2 * (cell - line * columns)
    y, x = top + row // (2 * CELLS), left + row // CELLS % 2
    share = tl.where(top + 1 < height, 0.5, 1.0) * tl.where(left + 1 < width, 0.5, 1.0)
    return (image * height + y) * width + x, (y < height) & (x < width), share


@triton.jit
def over_corners(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(x, (4, CELLS, x.shape[1])), 0)


@triton.jit
def cells_of_corners(chunk: tl.tensor) -> tl.tensor:
    return chunk * CELLS + tl.arange(0, 4 * CELLS)[:, None] % CELLS
