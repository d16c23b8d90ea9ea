"""Time and peak memory of each host before and after the swap: `python -m benchmarks.hosts [NAME ...]`."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Annotated, Any, NamedTuple

import efficientdet  # noqa: F401  It makes effdet importable on every torch.

# isort: split
import segmentation_models_pytorch as smp
import torch
import transformers
import typer
from effdet import create_model
from torch import Tensor, nn
from torchvision.models import get_model

from benchmarks.harness import DEFAULT_DEVICE, RESULTS, machine, peak_megabytes, report, time_side_by_side
from weave_fusion import TimmPyramid, swap_neck

FUSIONS = ("weave2", "weave")
Variants = dict[str, nn.Module]
Step = Callable[[Any, Tensor], Any]


class Host(NamedTuple):
    name: str
    size: tuple[int, int]
    build: Callable[[], Variants]
    loss: Step | None = None  # Without one, only inference is measured.
    predict: Step = nn.Module.__call__
    is_heavy: bool = False


def swapped(host: nn.Module, modes: Sequence[Any] = ("gated", "replace")) -> Variants:
    swaps = product(modes, FUSIONS)
    return {"host": host} | {f"{mode}, {x}": swap_neck(deepcopy(host), mode=mode, fusion=x) for mode, x in swaps}


def faster_rcnn() -> Variants:
    return swapped(get_model("fasterrcnn_resnet50_fpn", weights_backbone=None), ["gated"])


def torchvision_loss(model: nn.Module, images: Tensor) -> Any:
    target = {"boxes": images.new_tensor([[40, 40, 200, 200]]), "labels": images.new_ones(1, dtype=torch.long)}
    return sum(model(images, [target]).values())


def effdet_model() -> Variants:
    return swapped(create_model("efficientdet_d0", "train", pretrained_backbone=False, bench_labeler=True))


def effdet_loss(bench: nn.Module, images: Tensor) -> Tensor:
    return bench(images, {"bbox": images.new_tensor([[[40, 40, 200, 200]]]), "cls": images.new_ones(1, 1)})["loss"]


def yolo_model(name: str = "yolo11n") -> Variants:
    with tempfile.TemporaryDirectory() as settings:
        # Keeps Ultralytics off the network and away from the user's settings.
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=settings)
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import DetectionModel

        model: Any = DetectionModel(f"{name}.yaml", verbose=False)
        model.args = get_cfg()
        return swapped(model)


def yolo_loss(model: nn.Module, images: Tensor) -> Tensor:
    labels = {"batch_idx": images.new_zeros(1), "cls": images.new_zeros(1, 1), "bboxes": images.new_full((1, 4), 0.5)}
    return model({"img": images, **labels})[0].sum()


def timm_model() -> Variants:
    """timm has no neck of its own, so the same BiFPN with weighted sums stands for the host's."""
    necks = {"host": "sum"} | {f"replace, {fusion}": fusion for fusion in FUSIONS}
    return {name: TimmPyramid("resnet18", fusion=fusion) for name, fusion in necks.items()}


def mean_loss(model: nn.Module, images: Tensor) -> Any:
    return sum(output.mean() for output in model(images))


def transformers_model(name: str, **options: Any) -> Variants:
    model_class = getattr(transformers, name)
    return swapped(model_class(model_class.config_class(**options)), ["gated"])


def transformers_loss(model: nn.Module, images: Tensor) -> Tensor:
    labels = {"class_labels": images.new_ones(1, dtype=torch.long), "boxes": images.new_full((1, 4), 0.5)}
    return model(images, labels=[labels]).loss


def smp_model(architecture: str) -> Variants:
    return swapped(getattr(smp, architecture)("resnet34", encoder_weights=None, classes=21), ["gated"])


def real_time_detr() -> Variants:
    """The smallest published size, with ResNet-18."""
    widths = [64, 128, 256, 512]
    body = {"hidden_sizes": widths, "depths": [2] * 4, "layer_type": "basic", "out_indices": [2, 3, 4]}
    options = {"encoder_in_channels": widths[1:], "hidden_expansion": 0.5, "decoder_layers": 3, "num_labels": 80}
    backbone = {"model_type": "rt_detr_resnet", **body}
    return transformers_model("RTDetrV2ForObjectDetection", backbone_config=backbone, **options)


def d_fine() -> Variants:
    """Size S, with HGNetV2-B0."""
    widths = [64, 256, 512, 1024]
    body = {
        "model_type": "hgnet_v2", "hidden_sizes": widths, "out_indices": [2, 3, 4], "stem_channels": [3, 16, 16],
        "stage_in_channels": [16, *widths[:-1]], "stage_mid_channels": [16, 32, 64, 128], "stage_out_channels": widths,
        "stage_num_blocks": [1, 1, 2, 1], "stage_numb_of_layers": [3] * 4, "use_learnable_affine_block": True,
    }  # fmt: skip
    options = {"encoder_in_channels": widths[1:], "hidden_expansion": 0.5, "depth_mult": 0.34, "decoder_layers": 3}
    return transformers_model("DFineForObjectDetection", backbone_config=body, num_labels=80, **options)


def on_resnet50(name: str, stages: list[int], **options: Any) -> Variants:
    return transformers_model(name, backbone_config={"model_type": "resnet", "out_indices": stages}, **options)


DEFORMABLE_DETR = partial(on_resnet50, "DeformableDetrForObjectDetection", [2, 3, 4], num_labels=91)
UPERNET = partial(on_resnet50, "UperNetForSemanticSegmentation", [1, 2, 3, 4], auxiliary_in_channels=1024)
HOSTS = [
    Host("Faster R-CNN R50", (800, 1333), faster_rcnn, torchvision_loss, is_heavy=True),
    Host("EfficientDet-D0", (512, 512), effdet_model, effdet_loss, lambda bench, images: bench.model(images)),
    Host("YOLO11n", (640, 640), yolo_model, yolo_loss),
    Host("timm ResNet-18", (640, 640), timm_model, mean_loss),
    Host("RT-DETRv2 R18", (640, 640), real_time_detr, transformers_loss),
    Host("D-FINE S", (640, 640), d_fine, transformers_loss),
    Host("Deformable DETR R50", (480, 640), DEFORMABLE_DETR, is_heavy=True),
    Host("UperNet R50", (512, 512), UPERNET, is_heavy=True),
    Host("smp FPN R34", (512, 512), partial(smp_model, "FPN"), mean_loss),
    Host("smp UPerNet R34", (512, 512), partial(smp_model, "UPerNet")),
    Host("smp U-Net R34", (512, 512), partial(smp_model, "Unet"), mean_loss),
]


def infer(predict: Step, model: nn.Module, images: Tensor) -> None:
    with torch.no_grad():
        predict(model, images)


def train(loss: Step, model: nn.Module, images: Tensor) -> None:
    # It has no state to keep between steps. At any rate above zero, an untrained D-FINE diverges.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    loss(model, images).backward()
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
    for task, run, step in (("infer", infer, host.predict), ("train", train, host.loss)):
        if step is None:
            continue
        works = {neck: partial(run, step, model.train(task == "train"), images) for neck, model in models.items()}
        timings = time_side_by_side(works, device, rounds=3 if host.is_heavy else 5)
        times = {neck: timing.median for neck, timing in timings.items()}
        peaks = {neck: peak_megabytes(work, device) for neck, work in works.items()}
        for neck, row in rows.items():
            row |= {f"{task} ms": times[neck], f"{task} / host": times[neck] / times["host"], f"{task} MB": peaks[neck]}
    return list(rows.values())


def earlier_rows(device: str) -> list[dict[str, Any]]:
    """The rows that a partial run keeps. The table names one machine, so they must come from this one."""
    path = RESULTS / f"hosts-{device}.json"
    if not path.exists():
        return []
    earlier = json.loads(path.read_text())
    if earlier["machine"] != machine(device):
        raise typer.BadParameter(f"the other rows are from {earlier['machine']}: run all hosts, or give --no-publish")
    return earlier["rows"]


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Only the hosts whose names hold one of these.")] = None,
    device: str = DEFAULT_DEVICE,
    publish: bool = True,
) -> None:
    matches = {name: [host.name for host in HOSTS if name.lower() in host.name.lower()] for name in names or [""]}
    if unknown := [name for name, found in matches.items() if not found]:
        raise typer.BadParameter(f"{unknown[0]!r} is in none of {[host.name for host in HOSTS]}")
    chosen, order = set().union(*matches.values()), [host.name for host in HOSTS]
    rows = [row for row in earlier_rows(device) if row["detector"] not in chosen] if names and publish else []
    for host in HOSTS:
        if host.name in chosen:
            rows += (measured := measure(host, device))
            print(*measured, sep="\n", flush=True)
    if publish:
        report("hosts.md", "hosts", device, sorted(rows, key=lambda row: order.index(row["detector"])))


if __name__ == "__main__":
    typer.run(main)
