"""EfficientDet-D0, with or without WMF."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from effdet import EfficientDet, get_efficientdet_config
from torch import nn

from weave_fusion import swap_neck

from . import InputError

COARSEST_STRIDE = 128
NORM_MOMENTUM = 0.1  # At effdet's 0.01, a short run ends before the statistics have caught up with the weights.


class Wmf(StrEnum):
    REPLACE = "replace"
    GATED = "gated"
    NONE = "none"


def with_quick_norms(detector: EfficientDet) -> EfficientDet:
    for module in detector.fpn.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = NORM_MOMENTUM
    return detector


@dataclass(frozen=True)
class Architecture:
    """All that it takes to build a detector again."""

    classes: list[str]
    wmf: str
    image_size: int
    fusion: str = "weave"

    def build(self, pretrained: bool = False) -> EfficientDet:
        if self.image_size % COARSEST_STRIDE:
            raise InputError(f"--image-size must be a multiple of {COARSEST_STRIDE}, got {self.image_size}")
        config = get_efficientdet_config("efficientdet_d0")
        config.num_classes = len(self.classes)
        config.image_size = (self.image_size, self.image_size)
        config.norm_kwargs.momentum = NORM_MOMENTUM
        # effdet fails if it is asked for more candidates than there are anchors and classes.
        finest_anchors = (self.image_size // 2**config.min_level) ** 2 * config.num_scales * len(config.aspect_ratios)
        config.max_detection_points = min(config.max_detection_points, finest_anchors * config.num_classes)
        detector = EfficientDet(config, pretrained_backbone=pretrained)
        if self.wmf == Wmf.NONE:
            return detector
        mode: Literal["gated", "replace"] = "gated" if self.wmf == Wmf.GATED else "replace"
        return with_quick_norms(swap_neck(detector, mode=mode, fusion=self.fusion))
