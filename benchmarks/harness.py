"""What every benchmark shares: timing, peak memory, and publishing results as data and as a table in the docs."""

import json
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
DOCS = ROOT / "docs"
DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Work = Callable[[], object]


class Timing(NamedTuple):
    """Milliseconds per call: the median, and the 20% and 80% quantiles."""

    median: float
    low: float
    high: float


def _seconds(work: Work, device: str) -> float:
    start = time.perf_counter()
    work()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_side_by_side(
    contenders: Mapping[str, Work], device: str, seconds: float = 1.0, rounds: int = 3
) -> dict[str, Timing]:
    """Times each contender for about `seconds`, taking turns so that a drift of the machine hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for work in contenders.values():
        _seconds(work, device)
    for _ in range(rounds):
        for name, work in contenders.items():
            deadline = time.perf_counter() + seconds / rounds
            samples[name].append(_seconds(work, device))
            while time.perf_counter() < deadline:
                samples[name].append(_seconds(work, device))
    return {name: Timing(*(1e3 * np.quantile(taken, [0.5, 0.2, 0.8])).tolist()) for name, taken in samples.items()}


def peak_megabytes(work: Work, device: str) -> float:
    """The most tensor memory that one call holds at a time, beyond what was allocated before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    # Otherwise the memory that our kernels keep between calls would go uncounted.
    with (
        patch.multiple("weave_kernels.cpu.memory", MOST_RETAINED=0, MOST_RECYCLED=0),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace,
    ):
        work()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0)) / 1e6


def graphed(work: Work) -> Work:
    """The same GPU work, replayed from a CUDA graph."""
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        work()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def machine(device: str) -> str:
    """The hardware and versions that a figure belongs to."""
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {version('torch')}, Triton {version('triton')}"
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"torch {version('torch')}, Numba {version('numba')}"
    )


def save(name: str, device: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes a run's raw rows to `benchmarks/results/<name>-<device>.json`, one row a line."""
    RESULTS.mkdir(exist_ok=True)
    lines = ",\n".join(json.dumps(row) for row in rows)
    (RESULTS / f"{name}-{device}.json").write_text(
        f'{{"machine": {json.dumps(machine(device))}, "rows": [\n{lines}\n]}}\n'
    )


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else str(value)


def publish(page: str, name: str, device: str, rows: Sequence[Mapping[str, Any]], note: str = "") -> None:
    """Prints `rows` as a table and puts it in `docs/<page>`, between `<!-- name-device -->` and `<!-- end -->`."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = [columns, ["---"] * len(columns), *([_cell(row.get(column)) for column in columns] for row in rows)]
    table = (
        "\n".join(f"| {' | '.join(cells)} |" for cells in body) + "\n\n" + (note or f"Measured on {machine(device)}.")
    )
    print(table)
    marker, path = f"<!-- {name}-{device} -->", DOCS / page
    text, section = path.read_text(), f"{marker}\n{table}\n<!-- end -->"
    # A device's first table goes below the CPU's.
    is_new = marker not in text
    pattern = f"<!-- {name}-{'cpu' if is_new else device} -->.*?<!-- end -->"
    text, found = re.subn(pattern, lambda old: f"{old[0]}\n\n{section}" if is_new else section, text, flags=re.DOTALL)
    if not found:
        raise ValueError(f"{path} has no '<!-- {name}-cpu -->' ... '<!-- end -->' section to hold the table")
    path.write_text(text)


def report(page: str, name: str, device: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """For rows that are their own table."""
    save(name, device, rows)
    publish(page, name, device, rows)


def require_agreement(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = ((actual.float() - expected).norm() / expected.norm()).item()
    if not error <= tolerance:
        raise AssertionError(f"{name} differs from ours by {error:.1e}, so their times cannot be compared")
