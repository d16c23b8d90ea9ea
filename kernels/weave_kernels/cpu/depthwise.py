"""A depthwise 3x3 convolution over zero padding, on one segment of a row at a time. A token is a row of a matrix."""

from typing import NamedTuple

from weave_kernels.cpu.launch import ceil_div
from weave_kernels.cpu.matrices import Matrix, add_to, below, blank, copy_rows, get, put
from weave_kernels.cpu.simd import LANES, Pointer, Vector, inline, splat, subroutine
from weave_kernels.cpu.tiles import clear

SEGMENT = 48
_SPAN = SEGMENT + 2


class Segment(NamedTuple):
    first: int  # Counted through the batch.
    tokens: int
    y: int
    x: int
    height: int
    width: int


def count_segments(batch: int, height: int, width: int) -> int:
    return batch * height * ceil_div(width, SEGMENT)


@inline
def segment(item: int, height: int, width: int) -> Segment:
    """A row's segments are about equal, so that none is nearly empty."""
    per_row = ceil_div(width, SEGMENT)
    row, index = divmod(item, per_row)
    x = index * width // per_row
    return Segment(row * width + x, (index + 1) * width // per_row - x, row % height, x, height, width)


@inline
def blank_window(arena: Pointer, channels: int) -> Matrix:
    """For a segment and a border of one token, as three lines."""
    return blank(arena, 3 * _SPAN, channels)


@inline
def open_line(window: Matrix, source: Matrix, at: Segment, line: int) -> tuple[Matrix, Matrix, int]:
    """Clears what lies outside the map. The rest is for the caller to fill: where, from where, and how many tokens."""
    run, start, stop = below(window, line * _SPAN + 1), max(-1, -at.x), min(at.tokens + 1, at.width - at.x)
    if not 0 <= at.y + line - 1 < at.height:
        clear(below(run, -1).data, _SPAN * run.pitch)
        return run, source, 0
    clear(below(run, -1).data, run.pitch)
    clear(below(run, at.tokens).data, run.pitch)
    return below(run, start), below(source, at.first + (line - 1) * at.width + start), stop - start


@subroutine
def read_window(window: Matrix, source: Matrix, at: Segment) -> None:
    for line in range(3):
        target, inside, tokens = open_line(window, source, at, line)
        copy_rows(target, inside, tokens, window.pitch)


@inline
def mirrored(taps: Matrix) -> Matrix:
    """The taps that take the output's gradient to the input's."""
    return Matrix(below(taps, 8).data, -taps.pitch)


@inline
def _three(x: Matrix, row: int, step: int, column: int) -> tuple[Vector, Vector, Vector]:
    return get(x, row, column), get(x, row + step, column), get(x, row + 2 * step, column)


@inline
def _weigh(total: Vector, taps: tuple[Vector, ...], pixels: tuple[Vector, ...]) -> Vector:
    return total + taps[0] * pixels[0] + taps[1] * pixels[1] + taps[2] * pixels[2]


@subroutine
def convolve(out: Matrix, window: Matrix, taps: Matrix, bias: Matrix, tokens: int) -> None:
    for column in range(0, window.pitch, LANES):
        left, centre, right = _three(taps, 0, 3, column), _three(taps, 1, 3, column), _three(taps, 2, 3, column)
        start, pixels = get(bias, 0, column), _three(window, 1, _SPAN, column)
        here = _weigh(_weigh(start, left, _three(window, 0, _SPAN, column)), centre, pixels)
        ahead = _weigh(start, left, pixels)
        for token in range(tokens):
            pixels = _three(window, token + 2, _SPAN, column)
            put(out, token, column, _weigh(here, right, pixels))
            here, ahead = _weigh(ahead, centre, pixels), _weigh(start, left, pixels)


@subroutine
def add_tap_sums(dtaps: Matrix, x: Matrix, window: Matrix, tokens: int) -> None:
    """From the input and a window of the output's gradient."""
    for column in range(0, window.pitch, LANES):
        for line in range(3):
            run, left, centre, right = below(window, line * _SPAN), splat(0.0), splat(0.0), splat(0.0)
            for token in range(tokens):
                value = get(x, token, column)
                left += value * get(run, token, column)
                centre += value * get(run, token + 1, column)
                right += value * get(run, token + 2, column)
            for tap, total in enumerate((left, centre, right)):
                add_to(mirrored(dtaps), 3 * line + tap, column, total)
