"""Time and peak memory of each host detector before and after the swap: `python -m benchmarks.hosts`."""

import os
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from timeit import timeit
from typing import Any, NamedTuple

import torch
import typer
from effdet import create_model
from torch import Tensor, nn
from torchvision.models import get_model

from benchmarks.harness import DEFAULT_DEVICE, peak_megabytes, publish, save, time_side_by_side
from weave_fusion import TimmPyramid, swap_neck

Variants = dict[str, nn.Module]
Step = Callable[[Any, Tensor], Any]


class Host(NamedTuple):
    name: str
    size: tuple[int, int]
    build: Callable[[], Variants]
    loss: Step
    predict: Step = nn.Module.__call__
    tasks: tuple[str, ...] = ("infer", "train")
    is_heavy: bool = False


def swapped(host: nn.Module) -> Variants:
    return {"host": host, "gated": swap_neck(deepcopy(host)), "replace": swap_neck(deepcopy(host), mode="replace")}


def torchvision_model(name: str, short_side: int) -> Variants:
    return swapped(get_model(name, weights_backbone=None, min_size=short_side))


def torchvision_loss(model: nn.Module, images: Tensor) -> Any:
    target = {"boxes": images.new_tensor([[40, 40, 200, 200]]), "labels": images.new_ones(1, dtype=torch.long)}
    return sum(model(images, [target]).values())


def effdet_model() -> Variants:
    return swapped(create_model("efficientdet_d0", "train", pretrained_backbone=False, bench_labeler=True))


def effdet_loss(bench: nn.Module, images: Tensor) -> Tensor:
    return bench(images, {"bbox": images.new_tensor([[[40, 40, 200, 200]]]), "cls": images.new_ones(1, 1)})["loss"]


def yolo_model() -> Variants:
    with tempfile.TemporaryDirectory() as settings:
        # Keeps Ultralytics off the network and away from the user's settings.
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=settings)
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import DetectionModel

        model: Any = DetectionModel("yolo11n.yaml", verbose=False)
        model.args = get_cfg()
        return swapped(model)


def yolo_loss(model: nn.Module, images: Tensor) -> Tensor:
    labels = {"batch_idx": images.new_zeros(1), "cls": images.new_zeros(1, 1), "bboxes": images.new_full((1, 4), 0.5)}
    return model({"img": images, **labels})[0].sum()


def timm_model() -> Variants:
    """timm has no neck of its own, so the same BiFPN with weighted sums stands for the host's."""
    return {"host": TimmPyramid("resnet18", fusion="sum"), "replace": TimmPyramid("resnet18")}


def timm_loss(model: nn.Module, images: Tensor) -> Any:
    return sum(level.mean() for level in model(images))


FASTER_RCNN = partial(torchvision_model, "fasterrcnn_resnet50_fpn")
HOSTS = [
    Host("Faster R-CNN R50", (400, 666), partial(FASTER_RCNN, 400), torchvision_loss, tasks=("infer",), is_heavy=True),
    Host("Faster R-CNN R50", (800, 1333), partial(FASTER_RCNN, 800), torchvision_loss, is_heavy=True),
    Host("EfficientDet-D0", (512, 512), effdet_model, effdet_loss, lambda bench, images: bench.model(images)),
    Host("YOLO11n", (640, 640), yolo_model, yolo_loss),
    Host("timm ResNet-18", (640, 640), timm_model, timm_loss),
]


def infer(host: Host, model: nn.Module, images: Tensor) -> None:
    with torch.no_grad():
        host.predict(model, images)


def train(host: Host, model: nn.Module, images: Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)  # It has no state to keep between steps.
    host.loss(model, images).backward()
    optimizer.step()
    optimizer.zero_grad()


def measure(host: Host, device: str) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    models = {neck: model.to(device) for neck, model in host.build().items()}
    images = torch.rand(1, 3, *host.size, device=device)
    label = {"detector": host.name, "image": "{}x{}".format(*host.size)}
    rows: dict[str, dict[str, Any]] = {
        neck: {**label, "neck": neck, "M params": sum(weight.numel() for weight in model.parameters()) / 1e6}
        for neck, model in models.items()
    }
    for task, step in {"infer": infer, "train": train}.items():
        if task not in host.tasks:
            continue
        works = {neck: partial(step, host, model.train(task == "train"), images) for neck, model in models.items()}
        if device == "cpu" and host.is_heavy:
            # Each call takes seconds, so the one that measures memory is also the warm-up, and one more is timed.
            peaks = {neck: peak_megabytes(work, device) for neck, work in works.items()}
            times = {neck: 1e3 * timeit(work, number=1) for neck, work in works.items()}
        else:
            times = {neck: timing.median for neck, timing in time_side_by_side(works, device).items()}
            peaks = {neck: peak_megabytes(work, device) for neck, work in works.items()}
        for neck, row in rows.items():
            row |= {f"{task} ms": times[neck], f"{task} / host": times[neck] / times["host"], f"{task} MB": peaks[neck]}
    return list(rows.values())


def main(device: str = DEFAULT_DEVICE) -> None:
    rows = [row for host in HOSTS for row in measure(host, device)]
    save("hosts", device, rows)
    publish("hosts.md", "hosts", device, rows)


if __name__ == "__main__":
    typer.run(main)
