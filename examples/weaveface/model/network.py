"""The WeaveFace network."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from weave_fusion import NECKS, ResidualCBAM
from weaveface.errors import InputError
from weaveface.model.anchors import SIDES, decode_boxes, decode_landmarks, make_anchors
from weaveface.model.backbones import build_backbone
from weaveface.model.context import CCPM, ShuffleBlock, separable_block
from weaveface.model.pixels import Normalize
from weaveface.settings import Config

HEAD_WIDTHS = (4, 2, 10)


class Predictions(NamedTuple):
    """Per image and anchor, relative to the anchor: 4 box values, 2 logits (background, face), 10 landmark values."""

    boxes: Tensor
    logits: Tensor
    landmarks: Tensor


class PerLevel(nn.ModuleList):
    """Applies one module to each level of a pyramid."""

    def forward(self, maps: Iterable[Tensor]) -> list[Tensor]:
        return [module(x) for module, x in zip(self, maps, strict=True)]


class WeaveFace(nn.Module):
    """Maps `[B, 3, H, W]` images (BGR, 0 to 255, less 104, 117, 123) of any size to `Predictions`.

    Channels-last images are fastest. A new network has random weights, apart from a timm backbone with `pretrained`.
    """

    def __init__(self, config: Config | None = None, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config = config or Config()
        if config.neck not in NECKS:
            raise InputError(f"unknown neck {config.neck!r}: choose from {', '.join(NECKS)}")
        # Only what differs from the paper, since a fusion without a scan takes none of the scan's options.
        names = ("fusion", "divisor", "scans", "init")
        options = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(Config, name)}
        try:
            self.backbone = build_backbone(config.backbone, pretrained)
            if config.head == "paper":
                self.pre_cbam = PerLevel(map(ResidualCBAM, self.backbone.channels))
            self.neck = NECKS[config.neck](self.backbone.channels, config.width, num_layers=config.layers, **options)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(str(error)) from error
        if config.head == "paper":
            self.post_cbam = PerLevel(ResidualCBAM(config.width) for _ in SIDES)
            self.ccpm = PerLevel(CCPM(config.width) for _ in SIDES)
            self.shuffle = PerLevel(ShuffleBlock(config.width) for _ in SIDES)
        else:
            self.context = PerLevel(separable_block(config.width) for _ in SIDES)
        # One convolution does the work of the paper's three heads.
        self.heads = PerLevel(nn.Conv2d(config.width, len(sides) * sum(HEAD_WIDTHS), 1) for sides in SIDES)

    def forward(self, images: Tensor) -> Predictions:
        backbone, *stages = self.children()
        maps = [x.contiguous(memory_format=torch.channels_last) for x in backbone(images)]
        for stage in stages:
            maps = stage(maps)
        rows = torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, sum(HEAD_WIDTHS)) for x in maps], dim=1)
        return Predictions(*rows.split(HEAD_WIDTHS, dim=-1))

    def anchors(self, images: Tensor) -> Tensor:
        """The anchor of each row of the predictions for `images`."""
        return make_anchors(images.shape[2], images.shape[3], self.backbone.strides, images.device)


class Candidates(nn.Module):
    """The network between plain pixels and plain coordinates: everything but suppression.

    Maps uint8 RGB `[B, H, W, 3]` to boxes `[B, anchors, 4]`, scores `[B, anchors]`, landmarks `[B, anchors, 5, 2]`.
    """

    def __init__(self, network: WeaveFace) -> None:
        super().__init__()
        self.network = network
        self.normalize = Normalize().to(next(network.parameters()))

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images = self.normalize(rgb)
        boxes, logits, landmarks = (each.float() for each in self.network(images))
        anchors = self.network.anchors(images)
        # Not `sigmoid`: onnxruntime's loses the digits of small scores, which fails the export's check.
        scores = 1 / (1 + (logits[..., 0] - logits[..., 1]).exp())
        return decode_boxes(boxes, anchors), scores, decode_landmarks(landmarks, anchors).view(*scores.shape, 5, 2)
