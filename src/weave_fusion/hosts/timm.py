"""timm's backbones as feature pyramids."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from weave_fusion.hosts.common import build_neck
from weave_fusion.ops.checks import require_positive


class TimmFeatures(nn.Module):
    """The coarsest `levels` feature maps of a timm model, as a list of `[B, C, H, W]` tensors, finest first.

    Args:
        name: A timm model with a pyramid, such as "resnet18" or "swin_tiny_patch4_window7_224".
        levels: How many maps to return.
        pretrained: Whether to load timm's weights, which it downloads once.
        **timm_options: Passed to `timm.create_model`. `out_indices` picks the levels by position instead.

    Attributes:
        channels: The width of each map.
        strides: The input pixels per pixel of each map.
    """

    def __init__(self, name: str, levels: int = 3, pretrained: bool = False, **timm_options: Any) -> None:
        import timm

        super().__init__()
        require_positive(levels=levels)
        indices = timm_options.setdefault("out_indices", tuple(range(-levels, 0)))
        try:
            self.body = timm.create_model(name, pretrained=pretrained, features_only=True, **timm_options)
            info: Any = self.body.feature_info
            self.channels: list[int] = info.channels()
            self.strides: list[int] = info.reduction()
        except IndexError as error:
            raise ValueError(f"{name} does not have the feature levels {indices}: ask for fewer levels") from error
        if len(self.strides) > 1 and len(set(self.strides)) == 1:
            raise ValueError(
                f"{name} has no pyramid: its maps all have stride {self.strides[0]}. "
                "Choose a hierarchical backbone, such as a CNN or Swin."
            )
        self.returns_nhwc = getattr(self.body, "output_fmt", "NCHW") == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        return [level.permute(0, 3, 1, 2) if self.returns_nhwc else level for level in self.body(images)]


class TimmPyramid(nn.Module):
    """A timm backbone joined to a WMF neck: images to a list of `[B, out_channels, H, W]` maps, finest first.

    Args:
        name, levels, pretrained: As in `TimmFeatures`.
        neck: "bifpn", "fpn" or "panet".
        out_channels: The width of the neck and of every output.
        timm_options: Passed to `timm.create_model`, such as `{"img_size": 512}` for Swin.
        **neck_options: Passed to the neck: `num_layers`, `fusion`, `divisor`, `scans`, ...

    Example:
        >>> import torch
        >>> pyramid = TimmPyramid("resnet18", out_channels=32)
        >>> pyramid.strides, [tuple(level.shape) for level in pyramid(torch.randn(1, 3, 64, 96))]
        ([8, 16, 32], [(1, 32, 8, 12), (1, 32, 4, 6), (1, 32, 2, 3)])
    """

    def __init__(
        self,
        name: str,
        neck: str = "bifpn",
        levels: int = 3,
        pretrained: bool = False,
        out_channels: int = 64,
        timm_options: Mapping[str, Any] | None = None,
        **neck_options: Any,
    ) -> None:
        super().__init__()
        placement = {key: neck_options[key] for key in ("device", "dtype") if key in neck_options}
        self.backbone = TimmFeatures(name, levels, pretrained, **(timm_options or {})).to(**placement)
        self.neck = build_neck(neck, self.backbone.channels, out_channels, **neck_options)
        self.out_channels = out_channels
        self.strides = self.backbone.strides

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.neck(self.backbone(images))
