"""torchvision's detectors: everything happens in `model.backbone.fpn`."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from weave_fusion.hosts.common import build_neck, placed_like
from weave_fusion.hosts.gated import GatedNeck


def _widths(host: FeaturePyramidNetwork) -> tuple[list[int], int]:
    laterals = [block[0] for block in host.inner_blocks]
    return [conv.in_channels for conv in laterals], laterals[0].out_channels


class GatedPyramid(FeaturePyramidNetwork):
    """The host's FPN, under its own state-dict keys, then a gated neck on the levels that come from the backbone."""

    def __init__(self, host: FeaturePyramidNetwork, **options: Any) -> None:
        nn.Module.__init__(self)  # The FPN's own constructor would only make layers to throw away.
        in_channels, width = _widths(host)
        self.inner_blocks = host.inner_blocks
        self.layer_blocks = host.layer_blocks
        self.extra_blocks = host.extra_blocks
        self.weave = placed_like(GatedNeck([width] * len(in_channels), **options), host)
        self.training = host.training

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        pyramid = super().forward(x)
        for name, level in zip(x, self.weave([pyramid[name] for name in x]), strict=True):
            pyramid[name] = level
        return pyramid


class WeavePyramid(nn.Module):
    """A WMF neck in place of the host's FPN, then the host's extra levels (`pool`, or `p6` and `p7`)."""

    def __init__(self, host: FeaturePyramidNetwork, neck: str = "bifpn", **options: Any) -> None:
        super().__init__()
        self.weave = placed_like(build_neck(neck, *_widths(host), **options), host)
        self.extra_blocks = host.extra_blocks
        self.training = host.training

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        names, features = list(x), list(x.values())
        levels = self.weave(features)
        if self.extra_blocks is not None:
            levels, names = self.extra_blocks(levels, features, names)
        return OrderedDict(zip(names, levels, strict=True))


def swap(model: Any, gated: bool, **options: Any) -> None:
    backbone = getattr(model, "backbone", model)
    # A subclass may compute something else, which the new module would silently drop.
    if type(getattr(backbone, "fpn", None)) is not FeaturePyramidNetwork:
        raise TypeError(
            f"This {type(model).__name__} has no torchvision FeaturePyramidNetwork at backbone.fpn. Use RetinaNet, "
            "FCOS or an R-CNN with an FPN backbone, or call weave_fusion.GatedNeck on your own feature maps."
        )
    backbone.fpn = (GatedPyramid if gated else WeavePyramid)(backbone.fpn, **options)
