"""Exported hosts before and after a gated swap, WeaveFace's export, and the portable back end."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn
from torch.profiler import profile
from torch.utils._pytree import tree_leaves
from torchvision.models import get_model

import weaveface
from benchmarks.harness import Work, publish, report, require_agreement, save, time_side_by_side
from benchmarks.hosts import yolo_model
from benchmarks.models import VGA
from benchmarks.neck import our_neck, pyramid
from benchmarks.runtimes import RUNTIMES, Run, in_openvino
from weave_fusion import swap_neck, use_backend
from weave_fusion.hosts.gated import gates_of
from weaveface.model.network import Candidates

PAGE = "exports.md"
READ_ONNX: dict[str, Callable[[Path], Run]] = {
    "onnxruntime": RUNTIMES["onnxruntime"],
    "OpenVINO": in_openvino,
    "OpenVINO, bf16": partial(in_openvino, precision="bf16"),
    "OpenCV": RUNTIMES["OpenCV"],
}


def _yolo(name: str) -> nn.Module:
    network: Any = yolo_model(name)["host"]
    network.model[-1].export, network.model[-1].format = True, "onnx"  # As its own exporter sets them.
    return network


class _Dense(nn.Module):
    """A torchvision detector up to its head's outputs: few runtimes have the operators of the rest."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.detector.head(list(self.detector.backbone(images).values())).values())


HOSTS: list[tuple[str, int, str, Callable[[], nn.Module]]] = [
    ("YOLO11n", 640, "weave", partial(_yolo, "yolo11n")),
    ("YOLO11n", 640, "weave2", partial(_yolo, "yolo11n")),
    ("YOLO11n", 320, "weave2", partial(_yolo, "yolo11n")),
    ("YOLO11n-seg", 640, "weave2", partial(_yolo, "yolo11n-seg")),
    ("RetinaNet R50", 320, "weave2", partial(get_model, "retinanet_resnet50_fpn", weights_backbone=None)),
]


def _runs(model: nn.Module, images: Tensor, stem: Path) -> dict[str, Work]:
    """Each runtime's call, once it has agreed with PyTorch."""
    model = (_Dense(model) if hasattr(model, "transform") else model).eval()
    expected = tree_leaves(model(images))[0]
    torch.onnx.export(model, (images,), stem.with_suffix(".onnx"), opset_version=18, dynamo=False)
    loaded = {name: load(stem.with_suffix(".onnx")) for name, load in READ_ONNX.items()}
    for name, run in loaded.items():
        require_agreement(name, torch.tensor(run(images.numpy())[0]), expected, 0.1 if "bf16" in name else 1e-3)
    return {name: partial(run, images.numpy()) for name, run in loaded.items()}


def hosts(folder: Path) -> None:
    rows: list[dict[str, Any]] = []
    table: list[dict[str, Any]] = []
    for name, side, fusion, build in HOSTS:
        model, images, label = build(), torch.rand(1, 3, side, side), {"host": name, "pixels": side, "fusion": fusion}
        plain = _runs(model, images, folder / "host")
        for gate in gates_of(swap_neck(model, fusion=fusion)):
            nn.init.constant_(gate.weight, 0.5)
        cells = {}
        for runtime, work in _runs(model, images, folder / "swapped").items():
            timings = time_side_by_side({"host": plain[runtime], "swapped": work}, "cpu", 1.2, rounds=8)
            host, swapped = (timing.median for timing in timings.values())
            rows.append(label | {"runtime": runtime, "host ms": host, "swapped ms": swapped})
            cells[runtime] = f"{swapped:,.0f} / {host:,.0f} = **{swapped / host:.2f}**"
        table.append(label | cells)
        save("exports", "cpu", rows)
        publish(PAGE, "exports", "cpu", table)


def faces(folder: Path) -> None:
    path, rgb = folder / "weaveface.onnx", torch.randint(256, (1, *VGA, 3), dtype=torch.uint8)
    seconds = timeit(lambda: subprocess.run([sys.executable, "-m", "weaveface", "export", path], check=True), number=1)
    eager = Candidates(weaveface.load())
    work: dict[str, Work] = {"PyTorch, our kernels": partial(eager, rgb)}
    for name, load in READ_ONNX.items():
        work[name] = run = partial(load(path), rgb.numpy())
        require_agreement(name, torch.tensor(run()[0]), eager(rgb)[0], 0.1 if "bf16" in name else 1e-3)
    times = {name: timing.median for name, timing in time_side_by_side(work, "cpu", 3.0, rounds=6).items()}
    rows = [{"runs in": name, "ms": ms, "times ours": ms / times["PyTorch, our kernels"]} for name, ms in times.items()]
    report(PAGE, "weaveface-export", "cpu", [*rows, {"runs in": "`weaveface export` itself", "ms": 1e3 * seconds}])


def portable(_: Path) -> None:
    neck, maps = our_neck("cpu").eval(), pyramid(1, VGA, "cpu")
    work: dict[str, Work] = {
        name: partial(use_backend(name)(neck.forward), maps)  # type: ignore[arg-type]
        for name in ("portable", "reference", "cpu")
    }
    times = {name: timing.median for name, timing in time_side_by_side(work, "cpu", 3.0).items()}
    rows = [{"back end": name, "ms": ms, "times the portable": ms / times["portable"]} for name, ms in times.items()]
    with profile() as trace:  # Of the loop, a profile takes minutes.
        work["portable"]()
    names = [(event.name, getattr(event.cpu_parent, "name", "")) for event in trace.events()]
    rows[0]["operator calls"] = sum(name[:6] == "aten::" != parent[:6] for name, parent in names)
    report("speed.md", "portable", "cpu", rows)


PARTS = {part.__name__: part for part in (hosts, faces, portable)}


@torch.no_grad()
def main(parts: Annotated[list[str] | None, typer.Argument(help=f"Some of: {', '.join(PARTS)}.")] = None) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name in parts or PARTS:
            PARTS[name](Path(folder))


if __name__ == "__main__":
    typer.run(main)
