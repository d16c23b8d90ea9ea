"""Each CPU kernel against the time that its multiplications alone would take, and how evenly threads share it."""

import time
from collections import Counter, defaultdict
from functools import partial
from itertools import product
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.harness import Work, report, time_side_by_side
from benchmarks.models import TRAINING_SIZE, VGA, training_batch, training_step
from benchmarks.neck import our_neck, pyramid
from benchmarks.weaveface_network import images
from weave_fusion import DCNv3
from weave_kernels.cpu.launch import Kernel, Share, count_workers, kernel
from weave_kernels.cpu.memory import empty
from weave_kernels.cpu.simd import QUAD, Pointer, load, load_quad
from weave_kernels.interface import GATE_SIZE, GROUP_WIDTH, POINTS
from weaveface import WeaveFace

ROUNDS, MANY_THREADS = 200_000, 16
# Multiplications in one value of each function.
EXP2, SILU, SOFTPLUS, GELU, NORM = 6, 7, 16, 13, 4
SILU_SLOPE, GELU_SLOPE, NORM_BACK, BATCH_NORM_BACK = 9, 23, 7, 3
TITLES = {
    "forward": "scan",
    "backward": "scan_back",
    **{name: f"DCNv3's {name}" for name in ("prepare", "deform", "deform_back", "prepare_back")},
    **{name: f"CBAM's {name}" for name in ("pool", "summarise", "attend")},
}
REST = "PyTorch's layers, and Python"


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
    per_token, gate = scans * (2 * rank + 2 * states), NORM + SILU + 3
    return {
        "enter": channels * (1 + SILU + NORM) + 2 * scanned**2,
        "project": scanned * (1 + 9 + SILU + per_token),
        "forward": scans * scanned * (SOFTPLUS + 2 + states * (EXP2 + 4)),
        "finish": scanned * (gate + scanned) + channels**2 + channels * GELU // 2,
        "mix_back": 2 * scanned + 2 * channels**2 + channels * (GELU_SLOPE + 1) // 2,
        "gate_back": scanned * (gate + BATCH_NORM_BACK + 2 * scanned + SILU_SLOPE + 4 + NORM_BACK),
        "backward": scans * scanned * (SOFTPLUS + SILU + 7 + states * (EXP2 + 12)),
        "project_back": scanned * (2 * per_token + SILU_SLOPE + 1),
        "convolve_back": scanned * (18 + 2),
        "enter_back": channels * (SILU + NORM + NORM_BACK + SILU_SLOPE + 4)
        + scanned * (2 * BATCH_NORM_BACK + 4 * scanned),
        "resize_back": channels * 4 // 2,
    }


def multiplications_per_pixel(layer: DCNv3) -> dict[str, int]:
    channels, out = layer.output_proj.in_features, getattr(layer.narrow, "out_features", layer.output_proj.out_features)
    points, products = POINTS * layer.groups, channels * (3 * POINTS * layer.groups + out)
    deform = channels * (NORM + GELU) + products + points * (EXP2 + 10 + 4 * GROUP_WIDTH)
    back = channels * (NORM_BACK + GELU_SLOPE + 1) + 2 * products + points * (10 + 8 * GROUP_WIDTH)
    prepare = channels * (9 + channels)
    return {
        "prepare": prepare,
        "deform": deform,
        "deform_back": deform - channels * out + back,
        "prepare_back": 2 * prepare,
    }


def multiplications(network: WeaveFace, batch: int, size: tuple[int, int]) -> dict[str, int]:
    fine, middle, coarse = (batch * x[0, 0].numel() for x in pyramid(1, size, "cpu"))
    tokens, pixels = 2 * len(network.neck.layers) * (fine + 2 * middle + coarse), fine + middle + coarse
    per_pixel: Counter[str] = Counter()
    for layer in network.ccpm[0].modules():
        if isinstance(layer, DCNv3):
            per_pixel.update(multiplications_per_pixel(layer))
    gated = network.backbone.channels[0] + network.config.width
    # Pooling only adds and compares; each of those counts as one.
    per_pixel.update(pool=2 * gated, summarise=3 * gated, attend=2 * gated + 2 * (2 * GATE_SIZE**2 + SILU))
    counts = {name: count * tokens for name, count in multiplications_per_token(64, 32, 2, 16, 2).items()}
    return counts | {name: count * pixels for name, count in per_pixel.items()}


def seconds_per_kernel(work: Work, calls: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * calls)
    launch = Kernel.run

    def timed(launched: Kernel, *arguments: Any) -> None:
        start = time.perf_counter()
        launch(launched, *arguments)
        seconds[launched.name][call] += time.perf_counter() - start

    with patch.object(Kernel, "run", timed):
        for call in range(calls):
            start = time.perf_counter()
            work()
            seconds[REST][call] = time.perf_counter() - start - sum(x[call] for x in seconds.values())
    return {name: median(taken) for name, taken in seconds.items()}


def rows(seconds: dict[str, float], counts: dict[str, int], rate: float) -> list[dict[str, Any]]:
    return [
        {"kernel": TITLES.get(name, name), "ms": 1e3 * taken}
        | (
            {}
            if name not in counts
            else {"floor, ms": 1e3 * counts[name] / rate, "times the floor": taken * rate / counts[name]}
        )
        for name, taken in seconds.items()
    ]


def _slowest_worker(launched: Kernel, launch: bytes, workers: int) -> float:
    """Each one runs alone, so the machine need not have their cores."""
    seconds = []
    for worker in range(workers):
        start = time.thread_time()
        launched.compiled.ctypes(worker, worker + 1, launch)
        seconds.append(time.thread_time() - start)
    return max(seconds)


def longest_paths(work: Work, threads: int, calls: int = 15) -> dict[str, float]:
    """For each kernel, the seconds of its launches' slowest workers."""
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * calls)

    def timed(launched: Kernel, launch: bytes, _faults: Any) -> None:
        seconds[launched.name][call] += _slowest_worker(launched, launch, count_workers(launch))

    with patch.object(Kernel, "run", timed), patch("torch.get_num_threads", return_value=threads):
        for call in range(calls):  # noqa: B007
            work()
    return {name: min(taken) for name, taken in seconds.items()}


def balance() -> list[dict[str, Any]]:
    table = []
    for fusion, size in product(("weave", "weave2"), (VGA, (1024, 1024))):
        work = torch.no_grad()(partial(our_neck("cpu", fusion).eval(), pyramid(1, size, "cpu")))
        alone, shared = longest_paths(work, 1), longest_paths(work, MANY_THREADS)
        gains = {
            "the scan": alone["forward"] / shared["forward"],
            "all kernels": sum(alone.values()) / sum(shared.values()),
        }
        table.append({"fusion": fusion, "image": f"{size[1]}x{size[0]}", **gains})
    return table


def main() -> None:
    network, rate, batch = WeaveFace(), multiplications_per_second(), training_batch("cpu")
    seconds = seconds_per_kernel(torch.no_grad()(partial(network.eval(), images(1, VGA, "cpu"))), 200)
    report("speed.md", "floor", "cpu", rows(seconds, multiplications(network, 1, VGA), rate))
    seconds = seconds_per_kernel(training_step(network.train(), images(batch, TRAINING_SIZE, "cpu")), 20)
    counts = multiplications(network, batch, TRAINING_SIZE)
    for repeated_by_the_backward_pass in ("project", "prepare"):
        counts[repeated_by_the_backward_pass] *= 2
    report("speed.md", "floor-training", "cpu", rows(seconds, counts, rate))
    report("speed.md", "balance", "cpu", balance())


if __name__ == "__main__":
    main()
