import math
import pickle
from collections import OrderedDict
from copy import deepcopy

import pytest
import torch
from torchvision.models import detection, get_model
from torchvision.models.detection.backbone_utils import mobilenet_backbone, resnet_fpn_backbone

from benchmarks.harness import peak_megabytes
from helpers import slow
from hosts_tests.support import MODES, assert_same, calibrate, open_gates, run_onnx, without_gradient
from weave_fusion import swap_neck
from weave_fusion.hosts.torchvision import GatedPyramid

ONE_STAGE, TWO_STAGE = ["0", "1", "2", "p6", "p7"], ["0", "1", "2", "3", "pool"]
LEVELS = {
    "retinanet_resnet50_fpn": ONE_STAGE,
    "retinanet_resnet50_fpn_v2": ONE_STAGE,
    "fcos_resnet50_fpn": ONE_STAGE,
    "fasterrcnn_resnet50_fpn": TWO_STAGE,
    "fasterrcnn_resnet50_fpn_v2": TWO_STAGE,
    "fasterrcnn_mobilenet_v3_large_fpn": ["0", "1", "pool"],
    "fasterrcnn_mobilenet_v3_large_320_fpn": ["0", "1", "pool"],
    "maskrcnn_resnet50_fpn": TWO_STAGE,
    "maskrcnn_resnet50_fpn_v2": TWO_STAGE,
    "keypointrcnn_resnet50_fpn": TWO_STAGE,
}
FEW_BOXES = {"rpn_post_nms_top_n_train": 2, "rpn_post_nms_top_n_test": 2, "box_score_thresh": 0.0}
TARGET = {
    "boxes": torch.tensor([[8.0, 8.0, 60.0, 50.0]]),
    "labels": torch.tensor([1]),
    "masks": torch.ones(1, 64, 90, dtype=torch.uint8),
    "keypoints": torch.tensor([20.0, 20.0, 1.0]).repeat(1, 17, 1),
}


def small_backbone():
    return resnet_fpn_backbone(backbone_name="resnet18", weights=None, returned_layers=[3, 4])


def bare_pyramid(channels, width):
    """The least that counts as a torchvision backbone."""
    return detection.backbone_utils.BackboneWithFPN(torch.nn.Module(), {}, channels, width)


@pytest.mark.parametrize("name", LEVELS)
def test_every_detector_predicts_and_trains(name):
    options = FEW_BOXES if "rcnn" in name else {"score_thresh": 0.0}
    host = get_model(name, weights_backbone=None, num_classes=2, min_size=64, max_size=96, **options).eval()
    image, fpn = torch.rand(3, 64, 90), host.backbone.fpn
    with torch.no_grad():
        before, features = host([image]), host.backbone.body(image[None])
    assert len(before[0]["boxes"])
    for mode in MODES:
        host.backbone.fpn = deepcopy(fpn)
        model = swap_neck(host.eval(), mode=mode, num_layers=1)
        with torch.no_grad():
            levels = model.backbone.fpn(features)
            if mode == "gated":
                torch.testing.assert_close(model([image]), before, rtol=0, atol=0)
            assert isinstance(levels, OrderedDict)
            assert list(levels) == LEVELS[name]
            assert [level.shape for level in levels.values()] == [level.shape for level in fpn(features).values()]
        assert model.backbone.out_channels == 256
        model.backbone.body.requires_grad_(False)
        loss = sum(model.train()([image], [TARGET]).values())
        loss.backward()
        assert loss.isfinite()
        assert without_gradient(model) == []


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("neck", ["bifpn", "fpn", "panet"])
def test_odd_levels_of_an_image_padded_to_32(mode, neck):
    sizes = [(25, 42), (13, 21), (7, 11)]
    features = OrderedDict((str(i), torch.randn(1, 8, *size)) for i, size in enumerate(sizes))
    levels = swap_neck(bare_pyramid([8, 8, 8], 16), mode=mode, neck=neck).fpn(features)
    assert [level.shape[2:] for level in levels.values()] == [*sizes, (4, 6)]


def test_host_checkpoints_load_after_a_gated_swap_and_keys_stay_fixed():
    saved = small_backbone().state_dict()
    missing, unexpected = swap_neck(small_backbone()).load_state_dict(saved, strict=False)
    assert unexpected == []
    assert all(key.startswith("fpn.weave.") for key in missing)
    assert {"fpn.weave.gates.1.weight", "fpn.weave.neck.layers.0.top_down.0.fusion.mix.weight"} < set(missing)
    assert "fpn.weave.layers.2.bottom_up.0.input_weights" in swap_neck(small_backbone(), mode="replace").state_dict()


def test_a_pickle_that_names_the_former_class_opens_with_its_neck():
    fpn = open_gates(swap_neck(bare_pyramid([8, 8], 16))).fpn.eval()
    features = OrderedDict(a=torch.randn(2, 8, 6, 6), b=torch.randn(2, 8, 3, 3))
    expected = fpn(features)
    del fpn.weave_site
    fpn.__class__ = GatedPyramid
    torch.testing.assert_close(pickle.loads(pickle.dumps(fpn))(features), expected, rtol=0, atol=0)


def test_the_gate_opens_and_then_the_neck_learns():
    backbone = swap_neck(bare_pyramid([8, 8], 16)).fpn
    features = OrderedDict(a=torch.randn(2, 8, 6, 6), b=torch.randn(2, 8, 3, 3))
    optimizer = torch.optim.SGD(backbone.parameters(), lr=0.1)
    mix = backbone.weave.neck.layers[0].top_down[0].fusion.mix.weight
    moved = []
    for _ in range(2):
        optimizer.zero_grad()
        backbone(features)["a"].square().mean().backward()
        moved.append(bool(mix.grad.any()))
        optimizer.step()
    assert moved == [False, True]


@pytest.mark.parametrize("mode", MODES)
def test_autocast_keeps_the_hosts_dtype(mode):
    backbone = swap_neck(small_backbone(), mode=mode)
    with torch.autocast("cpu", torch.bfloat16):
        assert {level.dtype for level in backbone(torch.rand(1, 3, 64, 64)).values()} == {torch.bfloat16}


@pytest.mark.parametrize("mode", ["gated", slow("replace")])
def test_compiles_and_exports(mode):
    backbone = open_gates(swap_neck(small_backbone(), mode=mode, num_layers=1)).eval()
    images = torch.rand(1, 3, 64, 96)
    with torch.no_grad():
        expected = backbone(images)
        assert_same(torch.compile(backbone, fullgraph=True, backend="eager")(images), expected)
        assert_same(torch.export.export(backbone, (images,)).module()(images), expected)


@pytest.mark.parametrize("body", [slow("resnet"), "mobilenet"])
def test_a_whole_detector_exports_to_onnx_for_other_sizes(body, tmp_path):
    """torchvision's detectors need the TorchScript exporter. MobileNet's two levels are of one size."""
    backbone = (
        small_backbone()
        if body == "resnet"
        else mobilenet_backbone(
            backbone_name="mobilenet_v3_small", weights=None, fpn=True, norm_layer=torch.nn.BatchNorm2d
        )
    )
    backbone = calibrate(open_gates(swap_neck(backbone)), 2 * torch.randn(4, 3, 96, 128))
    anchors = detection.rpn.AnchorGenerator(((64,), (96,), (128,)), ((1.0,),) * 3)
    model = detection.FasterRCNN(backbone, 2, 96, 160, rpn_anchor_generator=anchors, **FEW_BOXES).eval()
    path, sizes = tmp_path / "model.onnx", {"input_names": ["image"], "dynamic_axes": {"image": [1, 2]}}
    torch.onnx.export(model, ([torch.rand(3, 96, 128)],), path, dynamo=False, **sizes)
    image = torch.rand(3, 150, 100)
    assert_same(run_onnx(path, image), list(model([image])[0].values()))


@pytest.mark.slow
def test_memory_is_linear_up_to_faster_rcnn_at_800_by_1333():
    """The finest level is then 200 x 336, which weaves into 134,400 tokens of 256 channels."""
    pyramid = swap_neck(bare_pyramid([8] * 4, 256), mode="replace", num_layers=1).fpn.eval()

    def peak(height, width):
        features = {str(i): torch.randn(1, 8, math.ceil(height / 2**i), math.ceil(width / 2**i)) for i in range(4)}
        with torch.no_grad():
            return peak_megabytes(lambda: pyramid(features), "cpu")

    assert peak(200, 336) <= 16 * 1.05 * peak(50, 84)
