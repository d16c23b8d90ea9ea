"""ONNX export."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from weave_fusion import use_backend
from weaveface.errors import ExportError
from weaveface.files import refuse_existing, write_new
from weaveface.model.network import Candidates, WeaveFace

OUTPUTS = ("boxes", "scores", "landmarks")
TRACED_SHAPE = (2, 480, 640, 3)  # The scans cut their sequences as is fastest at this size.
CHECKED_SHAPES = ((1, 75, 131, 3), (3, 200, 96, 3), (1, 20, 9, 3))
TOLERANCE = 1e-3


def _noise(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@use_backend("portable")  # For three small images, compiling the kernels would take longer.
def _largest_error(model: bytes, candidates: Candidates) -> float:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    errors = []
    for rgb in map(_noise, CHECKED_SHAPES):
        for actual, expected in zip(session.run(None, {"image": rgb.numpy()}), candidates(rgb), strict=True):
            errors.append((torch.from_numpy(actual) - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())


@torch.no_grad()
def export_onnx(network: WeaveFace, path: Path, report: Callable[[str], object] = lambda _: None) -> float:
    """Writes `Candidates` with a dynamic batch, height and width, once onnxruntime agrees with it at other sizes.

    Returns the largest error, relative to the largest value of its output. `report` is told each step.
    """
    refuse_existing(path)
    if getattr(network.backbone, "fixed_size", None):
        raise ExportError(f"{network.config.backbone} is built for one input size, so it cannot be exported for any")
    candidates = Candidates(deepcopy(network).cpu().float()).eval()
    outputs = OUTPUTS if network.config.landmarks else OUTPUTS[:2]
    candidates.register_forward_hook(lambda _module, _inputs, results: results[: len(outputs)])
    report("1/2 Tracing the network")
    axes = {name: {0: "batch", 1: "anchors"} for name in outputs} | {"image": {0: "batch", 1: "height", 2: "width"}}
    written: Any = BytesIO()
    # PyTorch's default exporter takes minutes over free sizes. This one warns of each shape check; we compare values.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            candidates,
            (_noise(TRACED_SHAPE),),
            written,
            input_names=["image"],
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=18,
            dynamo=False,
        )
    model = written.getvalue()
    report("2/2 Comparing onnxruntime with PyTorch")
    if not (error := _largest_error(model, candidates)) <= TOLERANCE:
        raise ExportError(f"onnxruntime differs from PyTorch by {error:.2g}, so {path} was not written")
    write_new(path, model)
    return error
