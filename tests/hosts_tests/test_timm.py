import pytest
import torch

from hosts_tests.support import without_gradient
from weave_fusion import TimmFeatures, TimmPyramid, WeavePANet


@pytest.mark.parametrize(
    ("name", "options", "channels"),
    [
        ("resnet18", {}, [128, 256, 512]),
        ("mobilenetv3_small_100", {}, [24, 48, 576]),
        ("swin_tiny_patch4_window7_224", {"img_size": (64, 96), "depths": (1, 1, 1, 1)}, [192, 384, 768]),
        ("mambaout_femto", {"depths": (1, 1, 1, 1)}, [96, 192, 288]),
    ],
)
def test_pyramid_trains_on_nchw_and_nhwc_backbones(name, options, channels):
    pyramid = TimmPyramid(name, out_channels=16, timm_options=options, num_layers=1)
    images, sizes = torch.randn(2, 3, 64, 96), [(8, 12), (4, 6), (2, 3)]
    assert (pyramid.backbone.channels, pyramid.strides) == (channels, [8, 16, 32])
    shapes = [(2, width, *size) for width, size in zip(channels, sizes, strict=True)]
    assert [level.shape for level in pyramid.backbone(images)] == shapes
    levels = pyramid(images)
    assert [level.shape for level in levels] == [(2, 16, *size) for size in sizes]
    sum(level.sum() for level in levels).backward()
    assert without_gradient(pyramid) == []


def test_options_reach_the_backbone_and_the_neck():
    pyramid = TimmPyramid("resnet18", "panet", levels=4, fusion="sum", dtype=torch.float64)
    assert isinstance(pyramid.neck, WeavePANet)
    assert pyramid.strides == [4, 8, 16, 32]
    assert {parameter.dtype for parameter in pyramid.parameters()} == {torch.float64}
    assert {"backbone.body.conv1.weight", "neck.projections.3.0.weight"} < set(pyramid.state_dict())
    assert TimmFeatures("resnet18", out_indices=(1, 2)).strides == [4, 8]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit_tiny_patch16_224", {}, "no pyramid.*stride 16"),
        ("resnet18", {"levels": 6}, "fewer levels"),
        ("mobilenetv3_small_100", {"levels": 6}, "fewer levels"),
        ("resnet18", {"levels": 0}, "levels must be at least 1"),
        ("resnet18", {"neck": "nas"}, "neck must be one of"),
    ],
)
def test_errors_name_the_cause(name, options, message):
    with pytest.raises(ValueError, match=message):
        TimmPyramid(name, **options)
