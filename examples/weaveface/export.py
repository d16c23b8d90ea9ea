"""ONNX export."""

from copy import deepcopy
from pathlib import Path

import onnxruntime
import torch
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

from weaveface.errors import ExportError
from weaveface.files import refuse_existing, write_new
from weaveface.model.network import Candidates, WeaveFace

OUTPUTS = ("boxes", "scores", "landmarks")
TRACED_SHAPE = (2, 160, 224, 3)
CHECKED_SHAPES = ((1, 75, 131, 3), (3, 200, 96, 3), (1, 20, 9, 3))
TOLERANCE = 1e-3


def _noise(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def _largest_error(model: bytes, candidates: Candidates) -> float:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    errors = []
    for rgb in map(_noise, CHECKED_SHAPES):
        for actual, expected in zip(session.run(None, {"image": rgb.numpy()}), candidates(rgb), strict=True):
            errors.append((torch.from_numpy(actual) - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())


@torch.no_grad()
def export_onnx(network: WeaveFace, path: Path) -> float:
    """Writes `Candidates` with a dynamic batch, height and width, once onnxruntime agrees with it at other sizes.

    Returns the largest error, relative to the largest value of its output.
    """
    refuse_existing(path)
    if getattr(network.backbone, "fixed_size", None):
        raise ExportError(f"{network.config.backbone} is built for one input size, so it cannot be exported for any")
    candidates = Candidates(deepcopy(network).cpu().float()).eval()
    program = torch.onnx.export(
        candidates,
        (_noise(TRACED_SHAPE),),
        input_names=["image"],
        output_names=OUTPUTS,
        dynamic_shapes=({0: "batch", 1: "height", 2: "width"},),
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node carries a stack trace, with this machine's paths.
    model = program.model_proto.SerializeToString()
    if not (error := _largest_error(model, candidates)) <= TOLERANCE:
        raise ExportError(f"onnxruntime differs from PyTorch by {error:.2g}, so {path} was not written")
    write_new(path, model)
    return error
