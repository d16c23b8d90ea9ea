"""The whole WeaveFace network beside the authors' way of running it and YuNet."""

from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import torch
import typer

from benchmarks.harness import DEFAULT_DEVICE, Work, report, time_side_by_side
from benchmarks.models import (
    TRAINING_SIZE,
    VGA,
    compare,
    cost_of_training,
    inference_beside_baselines,
    time_first_call,
    training_batch,
    training_beside_baselines,
)
from weaveface import Detector, WeaveFace
from weaveface.weights import INCLUDED

PAGE = "weaveface-speed.md"
FIRST_CALL = "import weaveface; model, inputs = weaveface.WeaveFace(), torch.ones(1, 3, 480, 640, device=device)"


def images(batch: int, size: tuple[int, int], device: str) -> torch.Tensor:
    return 50 * torch.randn(batch, *size, 3, device=device).permute(0, 3, 1, 2)


def opencv_detector(path: Path) -> Work:
    cv2.setNumThreads(torch.get_num_threads())
    detector = cv2.FaceDetectorYN.create(str(path), "", VGA[::-1])
    return partial(detector.detect, torch.randint(256, (*VGA, 3), dtype=torch.uint8).numpy())


def detectors(device: str, yunet: Path | None) -> None:
    rgb = torch.randint(256, (*VGA, 3), dtype=torch.uint8).numpy()
    work: dict[str, Work] = {name: partial(Detector(name, device=device), rgb) for name in INCLUDED}
    if yunet and device == "cpu":
        work["YuNet, OpenCV"] = opencv_detector(yunet)
    rows = [{"detector": name, "ms": each.median} for name, each in time_side_by_side(work, device, 2.0, 10).items()]
    report(PAGE, "weaveface-detectors", device, rows)


def main(
    device: str = DEFAULT_DEVICE,
    yunet: Annotated[Path | None, typer.Option(exists=True, help="YuNet's ONNX file.")] = None,
) -> None:
    torch.manual_seed(0)
    detectors(device, yunet)
    with torch.no_grad():
        inference = inference_beside_baselines(WeaveFace().to(device), images(1, VGA, device), device)
        if yunet and device == "cpu":
            inference["YuNet, OpenCV"] = opencv_detector(yunet)
        report(PAGE, "weaveface-inference", device, compare(inference, device))
    training = training_beside_baselines(
        WeaveFace().to(device), images(training_batch(device), TRAINING_SIZE, device), device
    )
    report(PAGE, "weaveface-step", device, compare(training, device, 4.0))
    report(PAGE, "weaveface-training-cost", device, cost_of_training(inference["ours"], training["ours"], device))
    report(PAGE, "weaveface-first-call", device, time_first_call(FIRST_CALL, device))


if __name__ == "__main__":
    typer.run(main)
