"""Each CPU kernel of the neck, at inference, against the time that its multiplications alone would take."""

import time
from collections import defaultdict
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.harness import report, time_side_by_side
from benchmarks.models import VGA
from benchmarks.neck import INPUTS, pyramid
from weave_fusion import WeaveBiFPN
from weave_kernels.cpu.launch import Kernel, Share, kernel
from weave_kernels.cpu.memory import empty
from weave_kernels.cpu.simd import QUAD, Pointer, load, load_quad

ROUNDS, CALLS = 200_000, 500
# Multiplications in one value of each function.
EXP2, SILU, SOFTPLUS, GELU, NORM = 6, 7, 16, 13, 4


@kernel
def _multiply_and_add(share: Share, values: Pointer, rounds: int) -> None:
    own = values + share.worker * 4 * QUAD
    a, b, c, factor = load_quad(own, 0), load_quad(own, QUAD), load_quad(own, 2 * QUAD), load(own, 3 * QUAD)
    for _ in range(rounds):
        a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
    own[0] = a + b + c


def multiplications_per_second() -> float:
    threads = torch.get_num_threads()
    values = empty(threads, 4 * QUAD).uniform_(0.1, 0.9)
    (timing,) = time_side_by_side({"": lambda: _multiply_and_add(threads, values, ROUNDS)}, "cpu").values()
    return threads * ROUNDS * 3 * QUAD / timing.low * 1e3


def multiplications_per_token(channels: int, scanned: int, scans: int, states: int, rank: int) -> dict[str, int]:
    return {
        "enter": channels * (1 + SILU + NORM) + 2 * scanned**2,
        "project": scanned * (1 + 9 + SILU + scans * (2 * rank + 2 * states)),
        "forward": scans * scanned * (SOFTPLUS + 2 + states * (EXP2 + 4)),
        "finish": scanned * (NORM + SILU + 3 + scanned) + channels**2 + channels * GELU // 2,
    }


@torch.no_grad()
def main() -> None:
    neck, maps = WeaveBiFPN([INPUTS] * 3).eval(), pyramid(1, VGA, "cpu")
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * CALLS)
    launch, rate = Kernel.__call__, multiplications_per_second()

    def timed(launched: Kernel, *arguments: Any) -> None:
        start = time.perf_counter()
        launch(launched, *arguments)
        seconds[launched.name][call] += time.perf_counter() - start

    with patch.object(Kernel, "__call__", timed):
        for call in range(CALLS):
            start = time.perf_counter()
            neck(maps)
            seconds["Python and the projections"][call] = (
                time.perf_counter() - start - sum(x[call] for x in seconds.values())
            )
    fine, middle, coarse = (x[0, 0].numel() for x in maps)
    tokens = 2 * len(neck.layers) * (fine + 2 * middle + coarse)
    floors = {name: count * tokens / rate for name, count in multiplications_per_token(64, 32, 2, 16, 2).items()}
    rows = [{"kernel": name.replace("forward", "scan"), "ms": 1e3 * median(taken)} for name, taken in seconds.items()]
    for row, (name, taken) in zip(rows, seconds.items(), strict=True):
        if name in floors:
            row |= {"floor, ms": 1e3 * floors[name], "times the floor": median(taken) / floors[name]}
    report("speed.md", "floor", "cpu", rows)


if __name__ == "__main__":
    main()
