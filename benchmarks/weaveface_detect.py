"""Where `weaveface detect` spends its time, and how long `weaveface evaluate` takes."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import DEFAULT_DEVICE, ROOT, publish, save, time_side_by_side
from weaveface import Detector, WeaveFace, evaluate
from weaveface.settings import BENCHMARK_THRESHOLD


def network_passing(share: float, image: Path, device: str) -> WeaveFace:
    """Random weights, biased such that about `share` of the anchors pass the benchmark's threshold."""
    torch.manual_seed(0)
    network = WeaveFace()
    detector = Detector(network, device=device)
    with torch.no_grad():
        rgb = detector.prepare(image).views[0][None].to(device)
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0  # One pass then sets the statistics, and the scores follow the picture.
        detector.candidates.train()(rgb)
        margins = detector.candidates.eval()(rgb)[1].logit()
        shift = torch.tensor(BENCHMARK_THRESHOLD).logit() - margins.quantile(1 - share) + (10 if share == 1 else 0)
        for head in network.heads:
            head.get_parameter("bias").view(2, -1)[:, 5] += shift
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
    clock(detector.candidates.network, "forward", on_device=True)
    start = time.perf_counter()
    faces = [len(result[1]) for result in detector.stream(images) if isinstance(result, tuple)]
    total, milliseconds = time.perf_counter() - start, 1e3 / len(images)
    return {
        "faces": round(sum(faces) / len(images)),
        "total, ms": total * milliseconds,
        "network, ms": seconds["forward"] * milliseconds,
        "decoding, ms": seconds["prepare"] * milliseconds,
        "waiting for it, ms": (total - seconds["find"]) * milliseconds,
        "post-processing, %": 100 * (seconds["find"] - seconds["forward"]) / total,
    }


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data")
    parser.add_argument("--weights", type=Path, help="adds rows for a trained network")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=DEFAULT_DEVICE)
    options = parser.parse_args()
    device = options.device
    images = sorted((options.data / "widerface/val/images").glob("*/*.jpg"))[:: 1 if device == "cuda" else 10]
    rows = []
    cases: list[tuple[float | None, bool]] = [(0.05, False), (1, False), (0.05, True)]
    for share, multi_scale in cases + [(None, False), (None, True)] * bool(options.weights):
        weights = options.weights if share is None else network_passing(share, images[0], device)
        detector = Detector(weights, BENCHMARK_THRESHOLD, multi_scale, device=device)
        label = "trained" if share is None else f"random, {share:.0%} of anchors pass"
        Detector(weights, device=device)(images[0])
        timings = breakdown(detector, images[::20] if multi_scale else images, device)
        rows.append({"weights": label, "test": "multi-scale" if multi_scale else "own size", **timings})
    for name, where, table in (("detect", device, rows), ("evaluate", "cpu", evaluation_rows(options.data))):
        save(f"weaveface-{name}", where, table)
        publish("weaveface-speed.md", name, where, table)


if __name__ == "__main__":
    main()
