"""Moves runs of tokens between tensors of either layout and dense `[tokens, pitch]` tiles that stay in cache."""

from typing import NamedTuple

from weave_kernels.cpu.simd import (
    FLOATS_PER_LINE,
    LANES,
    Pointer,
    Vector,
    inline,
    load,
    load_masked,
    prefetch,
    splat,
    store_masked,
    subroutine,
    transpose_block,
)


class Strided(NamedTuple):
    """A `[batch, tokens, groups, channels]` tensor in which either the channels or the tokens are adjacent."""

    data: Pointer
    batch: int
    token: int
    group: int
    channel: int


class Run(NamedTuple):
    """Steps `start` to `start + count` of one direction over a map."""

    start: int
    count: int  # type: ignore[assignment]
    onward: int  # From this run's start to that of the next one to be worked on.
    height: int
    width: int
    by_column: bool
    backwards: bool


@inline
def plan_run(start: int, onward: int, height: int, width: int, directions: int, group: int) -> Run:
    by_column, backwards = (directions == 4) & (group % 2 == 1), (directions > 1) & (2 * group >= directions)
    return Run(start, min(abs(onward), height * width - start), onward, height, width, by_column, backwards)


@inline
def token_at(run: Run, index: int) -> int:
    step = run.start + index
    if run.by_column:
        step = step % run.height * run.width + step // run.height
    return run.height * run.width - 1 - step if run.backwards else step


@inline
def select(x: Strided, batch: int, group: int, channel: int) -> Strided:
    return Strided(x.data + (batch * x.batch + group * x.group + channel * x.channel), 0, x.token, 0, x.channel)


@inline
def clear(target: Pointer, count: int) -> None:
    """`count` is a multiple of `LANES`."""
    for index in range(0, count, LANES):
        target[index] = splat(0.0)


@inline
def copy(target: Pointer, source: Pointer, count: int) -> None:
    if count < LANES:
        for index in range(count):
            target[index] = source[index]
    else:
        for index in range(0, count - LANES, LANES):
            target[index] = load(source, index)
        target[count - LANES] = load(source, count - LANES)


@inline
def load_some(source: Pointer, offset: int, count: int) -> Vector:
    """Only a last, partial vector is masked: masks keep a processor from fetching ahead and from forwarding stores."""
    return load(source, offset) if count >= LANES else load_masked(source, offset, count)


@inline
def store_some(target: Pointer, offset: int, count: int, value: Vector) -> None:
    if count >= LANES:
        target[offset] = value
    else:
        store_masked(target, offset, count, value)


@inline
def add_some(target: Pointer, offset: int, count: int, value: Vector) -> None:
    store_some(target, offset, count, load_some(target, offset, count) + value)


@subroutine
def transpose(target: Pointer, target_pitch: int, source: Pointer, source_pitch: int, rows: int, columns: int) -> None:
    """`rows` and `columns` describe the source. The last blocks overlap their neighbours instead of being masked."""
    if rows < LANES or columns < LANES:
        for row in range(rows):
            for column in range(columns):
                target[column * target_pitch + row] = source[row * source_pitch + column]
        return
    for first_row in range(0, rows, LANES):
        for first_column in range(0, columns, LANES):
            row, column = min(first_row, rows - LANES), min(first_column, columns - LANES)
            into, out_of = target + (column * target_pitch + row), source + (row * source_pitch + column)
            transpose_block(into, target_pitch, out_of, source_pitch)


@inline
def _fetch_next(x: Strided, run: Run, index: int, channels: int) -> None:
    """Asks for the next run's token at this index."""
    start = token_at(run, index + run.onward) * x.token
    for channel in range(0, channels, FLOATS_PER_LINE):
        prefetch(x.data, start + channel)


@inline
def _fetch_next_lines(x: Strided, run: Run, channels: int) -> None:
    """The same where the tokens are adjacent."""
    for channel in range(channels):
        for token in range(0, run.count, FLOATS_PER_LINE):
            prefetch(x.data, channel * x.channel + run.start + run.onward + token)


@subroutine
def read_tile(tile: Pointer, pitch: int, x: Strided, run: Run, channels: int) -> None:
    if x.channel == 1:
        for index in range(run.count):
            copy(tile + index * pitch, x.data + token_at(run, index) * x.token, channels)
            _fetch_next(x, run, index, channels)
    else:
        transpose(tile, pitch, x.data + run.start, x.channel, channels, run.count)
        _fetch_next_lines(x, run, channels)


@subroutine
def write_tile(tile: Pointer, pitch: int, x: Strided, run: Run, channels: int) -> None:
    if x.channel == 1:
        for index in range(run.count):
            copy(x.data + token_at(run, index) * x.token, tile + index * pitch, channels)
            _fetch_next(x, run, index, channels)
    else:
        transpose(x.data + run.start, x.channel, tile, pitch, run.count, channels)
        _fetch_next_lines(x, run, channels)
