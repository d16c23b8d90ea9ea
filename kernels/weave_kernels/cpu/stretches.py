"""Shares one sequence among several threads, where there are fewer sequences than threads.

With `n` workers a sequence has `n + 1` stretches, and two launches. In the first, one worker scans the first stretch,
and the others find what a later one makes of a state of zeros, and how much it leaves of any other. In the second,
each worker joins those summaries into the state ahead of one later stretch, and scans that.
"""

from typing import NamedTuple

import torch

from weave_kernels.cpu.matrices import NOWHERE, Matrix, below
from weave_kernels.cpu.memory import Address, empty
from weave_kernels.cpu.simd import LANES, Pointer, inline, load, subroutine
from weave_kernels.interface import CPU_TILE, ceil_div, round_up

SHORTEST = 2 * CPU_TILE


class Stretches(NamedTuple):
    workers: int  # For each sequence.
    tokens: int  # In each stretch but the last.
    summaries: Matrix  # Two rows for each: its last state, and its decays.
    launch: int


class Stretch(NamedTuple):
    sequence: int
    start: int
    stop: int
    is_exact: bool  # It starts from the true state.
    summary: Matrix  # Pitch 0 if none is wanted.


def launches(sequences: int, tokens: int, state_floats: int) -> list[tuple[int, Stretches]]:
    """The number of items of each, and the kernel's argument."""
    if (workers := min(torch.get_num_threads() // sequences, tokens // SHORTEST - 1)) < 2:
        return [(sequences, Stretches(1, tokens, NOWHERE, 0))]
    length = round_up(ceil_div(tokens, workers + 1), CPU_TILE)
    workers = ceil_div(tokens, length) - 1
    summaries = Matrix(Address(empty(2 * sequences * workers, state_floats)), state_floats)
    return [(sequences * workers, Stretches(workers, length, summaries, launch)) for launch in range(2)]


@inline
def stretch_of(stretches: Stretches, item: int, tokens: int) -> Stretch:
    sequence, worker = divmod(item, stretches.workers)
    start, own = (worker + stretches.launch) * stretches.tokens, below(stretches.summaries, 2 * item)
    summary = Matrix(own.data, 0 if stretches.launch else own.pitch)
    is_exact = stretches.launch == 1 or worker == 0
    return Stretch(sequence, start, min(start + stretches.tokens, tokens), is_exact, summary)


@subroutine
def catch_up(state: Pointer, floats: int, stretches: Stretches, item: int) -> None:
    """Takes a state of zeros to the one that the item's stretch starts from."""
    for earlier in range(item - item % stretches.workers, item + 1 if stretches.launch else 0):
        added = below(stretches.summaries, 2 * earlier)
        for index in range(0, floats, LANES):
            state[index] = load(added.data, added.pitch + index) * load(state, index) + load(added.data, index)
