"""The selective scan beside its peers: time and peak memory, forward and with the backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import (
    DEFAULT_DEVICE,
    DOCS,
    Timing,
    Work,
    graphed,
    peak_megabytes,
    publish,
    require_agreement,
    save,
    time_side_by_side,
)
from weave_fusion import selective_scan
from weave_fusion.ops.reference import in_mambas_layout
from weave_fusion.ops.scan import scan
from weave_kernels.interface import ScanInputs

DIRECTIONS, STATES = 2, 16
REPLAYS = 10  # In one CUDA graph, since starting it and waiting for it take as long as a small scan.
OURS, MAMBAS_LAYOUT = "ours", "selective_scan"
# These peers hold tokens x channels x states several times over.
MOST_UPDATES = {"loop": 2e8, "mambapy": 2e8}


class Case(NamedTuple):
    batch: int
    tokens: int
    channels: int
    dtype: torch.dtype = torch.float32
    decay: float = 1.0


CASES = [
    *(Case(1, tokens, 32) for tokens in (600, 2400, 9600, 40_000, 175_000)),
    Case(1, 9600, 32, decay=1e-4),
    Case(1, 9600, 32, torch.bfloat16),
    *(Case(1, 9600, channels) for channels in (44, 128, 256)),
    Case(8, 2400, 64),
    Case(32, 600, 256),
    Case(32, 12_800, 32),
    Case(32, 12_800, 32, torch.bfloat16),
]


def make_inputs(case: Case, device: str) -> ScanInputs:
    random = partial(torch.randn, case.batch, 1, case.tokens, device=device, dtype=case.dtype)
    delta, B, C = (random(DIRECTIONS, size) for size in (case.channels, STATES, STATES))
    A = -case.decay * (0.5 + torch.rand(DIRECTIONS, case.channels, STATES, device=device))
    skip, bias = torch.rand(2, DIRECTIONS, case.channels, device=device)
    return ScanInputs(random(1, case.channels).expand_as(delta), delta, A, B, C, skip, bias, True, DIRECTIONS)


def forward_and_backward(run: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Work:
    leaves, dy = [x.detach().requires_grad_() for x in tensors], torch.randn_like(run(*tensors))
    return lambda: torch.autograd.grad(run(*leaves), leaves, dy)


def measure(case: Case, device: str) -> list[dict[str, Any]]:
    """The peers get their flipped copies for free: only the scan itself is timed."""
    inputs = make_inputs(case, device)
    runs: dict[str, Any] = {
        OURS: lambda *x: scan(inputs.with_tensors(x))[0],
        MAMBAS_LAYOUT: lambda u, delta, A, B, C, D, bias: selective_scan(u, delta, A, B, C, D, None, bias, True),
    }
    if device == "cpu":
        others = {"loop": peers.per_token_loop, "mambapy": peers.mambapy}
        runs |= {name: run for name, run in others.items() if inputs.delta.numel() * STATES <= MOST_UPDATES[name]}
    elif peers.HAS_MAMBA_SSM:
        runs["mamba-ssm"] = peers.MambaKernel.apply
    given = dict.fromkeys(runs, in_mambas_layout(inputs)) | {OURS: list(inputs.tensors)}
    forward: dict[str, Work] = {name: partial(run, *given[name]) for name, run in runs.items()}
    expected = in_mambas_layout(inputs._replace(u=scan(inputs)[0]))[0]
    for name in runs.keys() - {OURS}:
        require_agreement(name, runs[name](*given[name]), expected, max(1e-3, torch.finfo(case.dtype).eps))
    both = {name: forward_and_backward(run, given[name]) for name, run in runs.items() if name != "loop"}
    rows = []
    for step, work in (("forward", forward), ("forward + backward", both)):
        memory = {name: peak_megabytes(each, device) for name, each in work.items() if name != "loop"}
        launches = {"eager": work} | (
            {"graph": {name: graphed(each, REPLAYS) for name, each in work.items()}} if device == "cuda" else {}
        )
        for launch, contenders in launches.items():
            timings = time_side_by_side(contenders, device, seconds=0.3)
            if launch == "graph":
                timings = {name: Timing(*(ms / REPLAYS for ms in timing)) for name, timing in timings.items()}
            described = {
                **case._asdict(),
                "dtype": str(case.dtype).removeprefix("torch."),
                "step": step,
                "launch": launch,
            }
            rows.append(described | {"ms": {name: t._asdict() for name, t in timings.items()}, "megabytes": memory})
    return rows


def table(rows: Sequence[dict[str, Any]], step: str, device: str) -> list[dict[str, Any]]:
    lines = []
    for row in (row for row in rows if row["step"] == step):
        times = {name: timing["median"] for name, timing in row["ms"].items()}
        line = {key: row[key] for key in ("batch", "tokens", "channels", "dtype", *["launch"] * (device == "cuda"))}
        line["decay"] = "fast" if row["decay"] == 1 else "slow"
        line |= {f"{name}, ms": time for name, time in times.items()}
        line |= {
            f"{name} / ours": time / times[OURS] for name, time in times.items() if name not in (OURS, MAMBAS_LAYOUT)
        }
        lines.append(line | {f"{name}, MB": size for name, size in row["megabytes"].items() if name != MAMBAS_LAYOUT})
    return lines


def plot(rows: Sequence[dict[str, Any]], device: str) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, step in zip(figure.subplots(1, 2, sharey=True), ("forward", "forward + backward"), strict=True):
        wanted = {
            "batch": 1,
            "channels": 32,
            "dtype": "float32",
            "decay": 1.0,
            "step": step,
            "launch": rows[-1]["launch"],
        }
        series = [row for row in rows if wanted.items() <= row.items()]
        for name in series[0]["ms"]:
            points = [(row["tokens"], row["ms"][name]["median"]) for row in series if name in row["ms"]]
            axes.loglog(*zip(*points, strict=True), "o-", label=name, color=f"C{list(rows[0]['ms']).index(name)}")
        axes.set(title=f"{step}, batch 1, 32 channels", xlabel="tokens", ylabel="ms")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(DOCS / f"scan-{device}.png", dpi=90)


def main(device: str = DEFAULT_DEVICE) -> None:
    torch.manual_seed(0)
    rows = [row for case in CASES for row in measure(case, device)]
    save("scan", device, rows)
    for name, step in (("scan-forward", "forward"), ("scan-training", "forward + backward")):
        publish("speed.md", name, device, table(rows, step, device))
    plot(rows, device)


if __name__ == "__main__":
    typer.run(main)
