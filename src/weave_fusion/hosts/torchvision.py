"""torchvision's detectors: everything happens in `model.backbone.fpn`."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from weave_fusion.hosts.attached import attach_neck
from weave_fusion.hosts.common import build_neck, placed_like
from weave_fusion.hosts.splice import splice


def _widths(host: FeaturePyramidNetwork) -> tuple[list[int], int]:
    laterals = [block[0] for block in host.inner_blocks]
    return [conv.in_channels for conv in laterals], laterals[0].out_channels


class GatedPyramid(FeaturePyramidNetwork):
    """Named by whole-model pickles from before `attach_neck`. It opens as an FPN with its neck attached."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__class__ = FeaturePyramidNetwork
        splice(self, self.weave)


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
            "FCOS or an R-CNN with an FPN backbone, or name your own pyramid in weave_fusion.attach_neck."
        )
    if gated:
        in_channels, width = _widths(backbone.fpn)
        attach_neck(backbone, [width] * len(in_channels), after="fpn", **options)
    else:
        backbone.fpn = WeavePyramid(backbone.fpn, **options)
