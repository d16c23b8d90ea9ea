import subprocess
import sys

import pytest
import torch
from effdet import create_model
from torch import nn
from torchvision.models import detection, resnet18
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from hosts_tests.support import MODES
from hosts_tests.tiny import TINY
from weave_fusion import WMF, FusionNode, no_decay_parameters, swap_neck
from weave_fusion.hosts.common import HOSTS


@pytest.fixture(params=HOSTS)
def model(request):
    if request.param in ("transformers", "segmentation_models_pytorch"):
        if request.node.callspec.params.get("mode") == "replace":
            pytest.skip("gated only")
        return TINY["RT-DETR" if request.param == "transformers" else "smp U-Net"]()
    if request.param == "torchvision":
        return detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=2)
    if request.param == "effdet":
        return create_model("efficientdet_d0", pretrained_backbone=False, image_size=(128, 128))
    return request.getfixturevalue("ultralytics").nn.tasks.DetectionModel("yolo11n.yaml", verbose=False)


def snapshot(model):
    descriptions = [str(getattr(model, name, "")) for name in ("yaml", "config")]
    return list(model.named_modules()), descriptions, [m.training for m in model.modules()]


@pytest.mark.parametrize("mode", MODES)
def test_errors_leave_the_model_untouched(model, mode):
    before = snapshot(model)
    for options, error, message in [
        ({"mode": "paper"}, ValueError, "'gated'.*'replace'"),
        ({"divisor": 7}, ValueError, "divisor 7"),
        ({"neck": "nas"}, ValueError, "neck"),
        ({"scan": 4}, TypeError, "scan"),
    ]:
        with pytest.raises(error, match=message):
            swap_neck(model, **{"mode": mode, **options})
        assert snapshot(model) == before
    swapped = snapshot(swap_neck(model, mode=mode))
    with pytest.raises(ValueError, match=r"already has a WMF neck.*fresh copy"):
        swap_neck(model)
    assert snapshot(model) == swapped


@pytest.mark.parametrize(("mode", "training"), [("gated", False), ("replace", False), ("gated", True)])
def test_keeps_dtype_and_mode_and_passes_options(model, mode, training):
    model.to(torch.bfloat16).train(training)
    frozen = next(module for module in model.modules() if isinstance(module, nn.BatchNorm2d)).eval()
    assert swap_neck(model, mode=mode, scans=4) is model
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert not frozen.training
    assert {module.training for module in set(model.modules()) - set(frozen.modules())} == {training}
    assert {module.scan.ss2d.scans for module in model.modules() if isinstance(module, WMF)} == {4}


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_keeps_device(model, device):
    swap_neck(model.to(device))
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}


def test_default_keeps_every_weight_and_spares_the_gates_from_decay(model):
    before = set(model.parameters())
    assert set(swap_neck(model).parameters()) > before
    gates = {name for name, _ in model.named_parameters() if ".gate" in name}
    assert gates
    assert gates <= no_decay_parameters(model)


def test_unknown_models_are_told_what_to_do():
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    for model, message in [
        (nn.Linear(1, 1), "GatedNeck"),
        ("retinanet", "got str"),
        (nn.DataParallel(backbone), "before wrapping"),
        (resnet18(), "no torchvision FeaturePyramidNetwork"),
        (detection.ssdlite320_mobilenet_v3_large(weights_backbone=None), "RetinaNet"),
    ]:
        with pytest.raises(TypeError, match=message):
            swap_neck(model)
    assert not any(isinstance(module, FusionNode) for module in backbone.modules())


def test_importing_the_library_imports_no_host():
    code = f"import sys, weave_fusion; print({ {'timm', 'huggingface_hub', *HOSTS} } & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
