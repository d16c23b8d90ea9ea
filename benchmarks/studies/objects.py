"""Study 2: the EfficientDet example's neck and heads, on a frozen ImageNet backbone, on HIT-UAV."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import efficientdet  # noqa: F401  It makes effdet importable on every torch.

# isort: split
import torch
from accelerate import Accelerator
from effdet import EfficientDet
from effdet.anchors import AnchorLabeler, Anchors
from effdet.loss import DetectionLoss
from filelock import FileLock
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks.studies.faces import NODES
from benchmarks.studies.hit_uav import CLASSES, PHOTO_WIDTH, AdamWLearner, objects_of, read_split, scores_of
from benchmarks.studies.study import Learner, Scores, Study, Variant, with_short_run
from efficientdet.data import EvaluationSet
from efficientdet.evaluation import detect
from efficientdet.model import Architecture, with_quick_norms
from weave_fusion import swap_neck
from weaveface.storage import FileFormat

LEVELS_OF_BACKBONE, SCORED_BATCH = 3, 4
FEATURES = FileFormat("weave_fusion.features", "version", 1)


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
    """The data is HIT-UAV's `normal_json`. There is no augmentation, so that the backbone runs once for an image."""

    name, batch_size, timed_size, is_mixed = "objects", 4, (384, 384), False
    architecture = Architecture(CLASSES, "none", 384)
    variants = with_short_run(NODES | {"sum": Variant({})})

    def detector(self, variant: str) -> EfficientDet:
        detector, neck = self.architecture.build(), self.variants[variant].neck
        detector.backbone.requires_grad_(False)
        return with_quick_norms(swap_neck(detector, mode="replace", **neck)) if neck else detector

    def learner(self, variant: str, device: torch.device) -> Learner:
        return _Learner(self.detector(variant).to(device, memory_format=torch.channels_last))

    def _features(self, split: str, device: torch.device) -> list[Tensor]:
        """The backbone's maps of every image, which are found once for all runs."""
        with FileLock(self.folder / f"{split}.lock"):
            if not (file := self.folder / f"{split}-features.safetensors").exists():
                backbone = self.architecture.build(pretrained=True).backbone.eval().requires_grad_(False).to(device)
                images = DataLoader(EvaluationSet(read_split(self.data, split).photos, self.architecture.image_size), 4)
                found = [backbone(x.to(device, memory_format=torch.channels_last)) for x, _ in images]
                levels = [torch.cat(level).permute(0, 2, 3, 1).cpu() for level in zip(*found, strict=True)]
                FEATURES.write(file, {str(index): x for index, x in enumerate(levels)}, {})
        return [x.to(device).permute(0, 3, 1, 2) for _, x in sorted(FEATURES.read(file)[0].items())]

    def batches(self, seed: int, step: int, device: torch.device, workers: int) -> Iterator[tuple[tuple, Any]]:
        levels, photos = self._features("train", device), read_split(self.data, "train").photos
        labeler = AnchorLabeler(Anchors.from_config(self.architecture.build().config), len(CLASSES))
        objects = [objects_of(photo, PHOTO_WIDTH, PHOTO_WIDTH) for photo in photos]
        boxes = [self.architecture.image_size * rows[:, [1, 0, 3, 2]] for rows in objects]
        order = RandomSampler(photos, num_samples=1 << 40, generator=torch.manual_seed(seed))
        for chosen in islice(BatchSampler(order, self.batch_size, drop_last=True), step, None):
            classes, codes, positives = labeler.batch_label_anchors(
                [boxes[index] for index in chosen], [objects[index][:, 4] + 1 for index in chosen]
            )
            yield (*(x[chosen] for x in levels), *(x.to(device) for x in (positives, *classes, *codes))), ()

    def score(self, detector: Any, device: torch.device) -> Scores:
        labels, accelerator = read_split(self.data, self.split), Accelerator(cpu=device.type == "cpu")
        maps = zip(*(x.split(SCORED_BATCH) for x in self._features(self.split, device)), strict=True)
        detector.backbone.forward = lambda _: list(next(maps))
        found = detect(detector, self.architecture, labels.photos, accelerator, SCORED_BATCH, workers=0)
        return scores_of(labels, found)
