"""Comparing whole models, for the neck's and the detector's benchmarks."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.harness import Work, graphed, peak_megabytes, require_agreement, time_side_by_side
from weave_fusion import use_backend

VGA, TRAINING_SIZE = (480, 640), (640, 640)
_FIRST_CALL = """
import time, torch
device = "{device}"
{setup}
model.to(device).eval()
start = time.perf_counter()
with torch.no_grad():
    model(inputs)[0].cpu()
print(time.perf_counter() - start)
"""


class _WithoutOurKernels(nn.Sequential):
    def forward(self, inputs: Any) -> Any:
        with use_backend("reference"):
            return super().forward(inputs)


def baselines(model: nn.Module, device: str) -> dict[str, nn.Module]:
    if device == "cuda" and not peers.HAS_MAMBA_SSM:
        print("mamba-ssm is not installed, so the authors' way is left out.")
        return {}
    authors = peers.as_its_authors_run_it(model)
    if device == "cuda":  # There it also runs from a CUDA graph.
        return {"authors' way": _WithoutOurKernels(authors)}
    compiled: Any = torch.compile(authors)
    return {"authors' way": _WithoutOurKernels(authors), "authors' way, torch.compile": _WithoutOurKernels(compiled)}


def inference_beside_baselines(model: nn.Module, inputs: Tensor | list[Tensor], device: str) -> dict[str, Work]:
    models = {"ours": model.eval()} | baselines(model, device)
    for name, other in models.items():
        require_agreement(
            name, other(inputs)[0], model(inputs)[0], 1e-2 if device == "cuda" else 1e-4
        )  # GPUs use TF32.
    return {name: partial(other, inputs) for name, other in models.items()}


def training_beside_baselines(model: nn.Module, inputs: Tensor | list[Tensor], device: str) -> dict[str, Work]:
    """The loop's backward pass takes many minutes, so the CPU has no baseline."""
    models = {"ours": model} | (baselines(model, device) if device == "cuda" else {})
    return {name: training_step(other, inputs) for name, other in models.items()}


def training_batch(device: str) -> int:
    return 32 if device == "cuda" else 4


def training_step(model: nn.Module, inputs: Any) -> Work:
    def step() -> None:
        outputs = model(inputs)
        torch.autograd.backward(outputs, [x.detach() for x in outputs])
        model.zero_grad()

    return step


def compare(work: Mapping[str, Work], device: str, seconds: float = 2.0) -> list[dict[str, Any]]:
    """A row for each contender, of which the first is ours. On a GPU, each also runs from a CUDA graph."""
    memory = {
        name: peak_megabytes(each, device)
        for name, each in work.items()
        if device == "cuda" or not name.startswith(("authors", "YuNet"))
    }
    graphs = {f"{name}, CUDA graph": graphed(each) for name, each in work.items() if device == "cuda"}
    timings = time_side_by_side({**work, **graphs}, device, seconds)
    ours = next(iter(timings.values())).median
    return [
        {"model": name, "ms": t.median, "times ours": t.median / ours, "peak MB": memory.get(name)}
        for name, t in timings.items()
    ]


def cost_of_training(inference: Work, training: Work, device: str) -> list[dict[str, Any]]:
    """Both are timed in turns, since this is a ratio."""
    timings = time_side_by_side({"inference": torch.no_grad()(inference), "training": training}, device, 6.0, rounds=6)
    pixels = {"inference": prod(VGA), "training": training_batch(device) * prod(TRAINING_SIZE)}
    rates = {f"{name}, ms per megapixel": timing.median * 1e6 / pixels[name] for name, timing in timings.items()}
    fast, slow = rates.values()
    return [rates | {"training / inference": slow / fast}]


def time_first_call(setup: str, device: str) -> list[dict[str, Any]]:
    """`setup` is code that makes a `model` and its `inputs` in a new process."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALL.format(device=device, setup=setup)]
        seconds = {state: float(subprocess.check_output(command, env=environment)) for state in ("cold", "cached")}
    return [{f"{state} kernels, s": taken for state, taken in seconds.items()}]
