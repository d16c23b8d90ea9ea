"""WeaveFace's neck beside the authors' way of running it and a convolutional BiFPN; then other widths and sizes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import typer
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.harness import (
    DEFAULT_DEVICE,
    Work,
    graphed,
    peak_megabytes,
    report,
    require_agreement,
    time_side_by_side,
)
from weave_fusion import WeaveBiFPN

INPUTS, VGA, TRAINING_SIZE = 16, (480, 640), (640, 640)
SHAPES = [
    *((64, 2, size) for size in ((320, 320), VGA, (803, 1333), (1024, 1024), (2048, 2048))),
    *((64, scans, VGA) for scans in (1, 4)),
    *((width, 2, VGA) for width in (88, 160, 256)),
]
FIRST_CALL = """
import time, torch, weave_fusion
neck = weave_fusion.WeaveBiFPN([16] * 3).to("{device}").eval()
maps = [torch.ones(1, 16, 60 >> level, 80 >> level).to("{device}") for level in range(3)]
start = time.perf_counter()
with torch.no_grad():
    neck(maps)[0].cpu()
print(time.perf_counter() - start)
"""


def pyramid(batch: int, size: tuple[int, int], device: str) -> list[Tensor]:
    shapes = [(batch, -(-size[0] // stride), -(-size[1] // stride), INPUTS) for stride in (8, 16, 32)]
    return [torch.randn(shape, device=device).permute(0, 3, 1, 2) for shape in shapes]


def training_step(model: nn.Module, inputs: Any) -> Work:
    def step() -> None:
        outputs = model(inputs)
        torch.autograd.backward(outputs, [x.detach() for x in outputs])
        model.zero_grad()

    return step


def compare(work: Mapping[str, Work], device: str, seconds: float = 2.0) -> list[dict[str, Any]]:
    """A row for each contender, of which the first is ours. On a GPU, each also runs from a CUDA graph."""
    memory = {
        name: peak_megabytes(each, device) for name, each in work.items() if device == "cuda" or "authors" not in name
    }
    graphs = {
        f"{name}, CUDA graph": graphed(each)
        for name, each in work.items()
        if device == "cuda" and "compile" not in name
    }
    timings = time_side_by_side({**work, **graphs}, device, seconds)
    ours = next(iter(timings.values())).median
    return [
        {"model": name, "ms": t.median, "times ours": t.median / ours, "peak MB": memory.get(name)}
        for name, t in timings.items()
    ]


def baselines(model: nn.Module, device: str) -> dict[str, Any]:
    if device == "cuda" and not peers.HAS_MAMBA_SSM:
        print("mamba-ssm is not installed, so the authors' way is left out.")
        return {}
    authors = peers.as_its_authors_run_it(model)
    return {"authors' way": authors, "authors' way, torch.compile": torch.compile(authors)}


def convolutional(width: int, size: tuple[int, int], maps: list[Tensor]) -> dict[str, tuple[nn.Module, list[Tensor]]]:
    layouts = {"effdet BiFPN": torch.contiguous_format, "effdet BiFPN, channels-last": torch.channels_last}
    return {
        name: (
            peers.effdet_bifpn(INPUTS, width, size).to(maps[0].device, memory_format=layout),  # type: ignore[call-overload]
            [x.contiguous(memory_format=layout) for x in maps],
        )
        for name, layout in layouts.items()
    }


def inference_of(models: Mapping[str, tuple[Any, list[Tensor]]]) -> dict[str, Work]:
    # effdet appends to the list that it is given.
    return {
        name: partial(lambda model, maps: model(list(maps)), model.eval(), maps)
        for name, (model, maps) in models.items()
    }


@torch.no_grad()
def inference(device: str) -> list[dict[str, Any]]:
    neck, maps = WeaveBiFPN([INPUTS] * 3, device=device).eval(), pyramid(1, VGA, device)
    models = {"ours": neck} | baselines(neck, device)
    for name, model in models.items():
        require_agreement(name, model(maps)[0], neck(maps)[0], 1e-2 if device == "cuda" else 1e-4)  # GPUs use TF32.
    return compare(
        inference_of({name: (model, maps) for name, model in models.items()} | convolutional(64, VGA, maps)), device
    )


def training(device: str) -> list[dict[str, Any]]:
    """The loop's backward pass takes minutes, so on the CPU the peer is the convolutional neck alone."""
    neck, maps = WeaveBiFPN([INPUTS] * 3, device=device), pyramid(32 if device == "cuda" else 4, TRAINING_SIZE, device)
    work = {"ours": training_step(neck, maps)}
    if device == "cuda":
        work |= {name: training_step(model, maps) for name, model in baselines(neck, device).items()}
    for name, (model, inputs) in convolutional(64, TRAINING_SIZE, maps).items():
        work[name] = training_step(model, inputs)
    return compare(work, device, 4.0)


@torch.no_grad()
def shapes(device: str) -> list[dict[str, Any]]:
    rows = []
    for width, scans, size in SHAPES:
        maps, neck = pyramid(1, size, device), WeaveBiFPN([INPUTS] * 3, width, scans=scans, device=device)
        work = inference_of({"ours": (neck, maps)} | convolutional(width, size, maps))
        ours, *others = (timing.median for timing in time_side_by_side(work, device).values())
        described = {"width": width, "scans": scans, "image": f"{size[1]}x{size[0]}", "ours, ms": ours}
        rows.append(
            described
            | {
                "ms per megapixel": ours * 1e6 / size[0] / size[1],
                "effdet, ms": min(others),
                "ours / effdet": ours / min(others),
            }
        )
    return rows


def first_call(device: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", FIRST_CALL.format(device=device)]
        return [
            {
                f"{state} kernels, s": float(subprocess.check_output(command, env=environment))
                for state in ("cold", "cached")
            }
        ]


def main(device: str = DEFAULT_DEVICE) -> None:
    torch.manual_seed(0)
    for measure in (inference, training, shapes, first_call):
        report("speed.md", f"neck-{measure.__name__.replace('_', '-')}", device, measure(device))


if __name__ == "__main__":
    typer.run(main)
