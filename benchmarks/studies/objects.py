"""Study 2: the EfficientDet example's neck and heads, on a frozen ImageNet backbone, on HIT-UAV."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from effdet import EfficientDet
from effdet.anchors import AnchorLabeler, Anchors
from effdet.loss import DetectionLoss
from torch import Tensor

from benchmarks.studies.faces import NODES
from benchmarks.studies.hit_uav import CLASSES, AdamWLearner, read_split, scores_of, training_batches
from benchmarks.studies.study import Learner, Scores, Study, Variant, with_short_runs
from efficientdet.evaluation import detect
from efficientdet.model import Architecture, with_quick_norms
from weave_fusion import swap_neck

LEVELS_OF_BACKBONE = 3


class _Learner(AdamWLearner):
    def __init__(self, detector: EfficientDet) -> None:
        super().__init__(detector, lr=4e-3)
        self.criterion = DetectionLoss(detector.config)

    def forward(self, *inputs: Tensor) -> Tensor:
        features, (positives, *targets) = inputs[:LEVELS_OF_BACKBONE], inputs[LEVELS_OF_BACKBONE:]
        levels = self.detector.fpn(list(features))
        classes, boxes = targets[: len(levels)], targets[len(levels) :]
        return self.criterion(
            self.detector.class_net(levels), self.detector.box_net(levels), classes, boxes, positives
        )[0]

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return outputs.clone()


class Objects(Study):
    """The data is HIT-UAV's `normal_json`."""

    name, batch_size, timed_size, split = "objects", 8, (512, 512), "test"
    architecture = Architecture(CLASSES, "none", 512)
    variants = with_short_runs(NODES | {"sum": Variant({})}, "sum", "WMF", "weave2")

    def detector(self, variant: str, pretrained: bool = False) -> EfficientDet:
        detector, neck = self.architecture.build(pretrained), self.variants[variant].neck
        detector.backbone.requires_grad_(False)
        return with_quick_norms(swap_neck(detector, mode="replace", **neck)) if neck else detector

    def learner(self, variant: str, device: torch.device) -> Learner:
        return _Learner(self.detector(variant, pretrained=True).to(device, memory_format=torch.channels_last))

    def batches(self, seed: int, step: int, device: torch.device, workers: int) -> Iterator[tuple[tuple, Any]]:
        host = self.architecture.build(pretrained=True)
        backbone = host.backbone.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
        labeler, size = AnchorLabeler(Anchors.from_config(host.config), len(CLASSES)), self.architecture.image_size

        def labelled(objects: list[Tensor]) -> list[Tensor]:
            given = [size * rows[:, [1, 0, 3, 2]] for rows in objects], [rows[:, 4] + 1 for rows in objects]
            classes, boxes, positives = labeler.batch_label_anchors(*given)
            return [positives, *classes, *boxes]

        seed = seed << 24 | step
        for images, targets in training_batches(self.data, size, self.batch_size, labelled, seed, device, workers):
            yield (*backbone(images), *targets), ()

    def score(self, detector: Any, device: torch.device) -> Scores:
        labels, accelerator = read_split(self.data, self.split), Accelerator(cpu=device.type == "cpu")
        return scores_of(labels, detect(detector, self.architecture, labels.photos, accelerator, 32, workers=0))
