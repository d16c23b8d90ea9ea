"""Where `weaveface detect` spends its time, and how long `weaveface evaluate` takes."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import typer

from benchmarks.harness import DEFAULT_DEVICE, ROOT, publish, save, time_side_by_side
from weaveface import Detector, WeaveFace, evaluate, load
from weaveface.settings import BENCHMARK_THRESHOLD


def with_every_anchor_passing(network: WeaveFace) -> WeaveFace:
    """The worst case for suppression."""
    for head in network.heads:
        head.get_parameter("bias").data.view(2, -1)[:, 5] += 20
    return network


def breakdown(detector: Detector, images: Sequence[Path], device: str) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)

    def clock(owner: object, method: str, on_device: bool) -> None:
        work: Callable[..., Any] = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = work(*arguments)
            if on_device and device == "cuda":
                torch.cuda.synchronize()
            seconds[method] += time.perf_counter() - start
            return result

        setattr(owner, method, timed)

    clock(detector, "prepare", on_device=False)
    clock(detector, "find", on_device=True)
    clock(detector, "_run", on_device=True)  # Outside the CUDA graphs: no capture may wait for the GPU.
    start = time.perf_counter()
    faces = [len(result[1]) for result in detector.stream(images) if isinstance(result, tuple)]
    total, milliseconds = time.perf_counter() - start, 1e3 / len(images)
    return {
        "faces": round(sum(faces) / len(images)),
        "total, ms": total * milliseconds,
        "network, ms": seconds["_run"] * milliseconds,
        "decoding, ms": seconds["prepare"] * milliseconds,
        "waiting for it, ms": (total - seconds["find"]) * milliseconds,
        "post-processing, %": 100 * (seconds["find"] - seconds["_run"]) / total,
    }


def start_rows(photo: Path, weights: str | None, device: str) -> list[dict[str, Any]]:
    """Whole processes, with the kernels already on disk."""
    detect = ["-m", "weaveface", "detect", str(photo), "--device", device, *(["--weights", weights] if weights else [])]
    commands = {"python -c 'import torch'": ["-c", "import torch"], "weaveface detect photo.jpg": detect}
    work = {
        name: partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        for name, arguments in commands.items()
    }
    seconds = [timing.median / 1e3 for timing in time_side_by_side(work, "cpu", rounds=7).values()]
    return [
        {"command": name, "seconds": each, "times the import": each / seconds[0]}
        for name, each in zip(commands, seconds, strict=True)
    ]


def evaluation_rows(data: Path) -> list[dict[str, Any]]:
    sets = {
        "WIDER FACE, YOLOv7-tiny": ("widerface/predictions_yolov7_tiny", "widerface/ground_truth"),
        "AFW, DPM": ("afw_pascal/AFW_DPM.txt", "afw_pascal/new_annotations_AFW.mat"),
        "PASCAL Faces, DPM": ("afw_pascal/PASCAL_DPM.txt", "afw_pascal/Annotations_Face_PASCALLayout_large_fixed.mat"),
    }
    work = {name: partial(evaluate, data / found, data / truth) for name, (found, truth) in sets.items()}
    return [
        {
            "set and detector": name,
            "AP": " / ".join(f"{curve.ap:.2f}" for curve in work[name]().curves.values()),
            "seconds": timing.median / 1e3,
        }
        for name, timing in time_side_by_side(work, "cpu").items()
    ]


def main(data: Path = ROOT.parent / "shared/data", weights: str | None = None, device: str = DEFAULT_DEVICE) -> None:
    images = sorted((data / "widerface/val/images").glob("*/*.jpg"))[:: 1 if device == "cuda" else 10]
    rows = []
    cases = {"trained": load(weights), "every anchor passes": with_every_anchor_passing(load(weights))}
    for label, multi_scale in product(cases, (False, True)):
        detector = Detector(cases[label], BENCHMARK_THRESHOLD, multi_scale, device=device, close_ups=False)
        Detector(cases[label], device=device)(images[0])
        some = images if label == "trained" else images[:20]
        timings = breakdown(detector, some[::20] if multi_scale else some, device)
        rows.append({"weights": label, "test": "multi-scale" if multi_scale else "own size", **timings})
    tables = {"detect": rows, "start": start_rows(images[0], weights, device), "evaluate": evaluation_rows(data)}
    for name, table in tables.items():
        where = "cpu" if name == "evaluate" else device
        save(f"weaveface-{name}", where, table)
        publish("weaveface-speed.md", name, where, table)


if __name__ == "__main__":
    typer.run(main)
