"""The hosts of the export matrix. Each builder gives a small swapped `Flat` model and an example of its input."""

import torch

from export_tests.formats import Flat
from hosts_tests.tiny import TINY
from weave_fusion import swap_neck


def torchvision_retinanet():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, returned_layers=[3, 4]
    )
    detector = swap_neck(RetinaNet(backbone, 2), fusion="weave2")
    return Flat(detector, lambda model, images: model.backbone(images)), torch.randn(2, 3, 64, 96)


def effdet():
    from effdet import EfficientDet, get_efficientdet_config

    config = get_efficientdet_config("efficientdet_d0")
    config.update({"backbone_name": "test_efficientnet", "backbone_args": {}, "num_classes": 2})
    config.update({"image_size": (64, 128), "max_level": 5, "num_levels": 3, "fpn_cell_repeats": 1})
    return Flat(swap_neck(EfficientDet(config, pretrained_backbone=False))), torch.randn(2, 3, 64, 128)


def predictions(model, images):
    output = model(images)
    return [output[key] for key in ("logits", "pred_boxes") if key in output] if isinstance(output, dict) else output


def tiny(name):
    """One pass over two levels: the time that an export takes goes with the number of nodes."""
    return Flat(swap_neck(TINY[name](), neck="fpn", levels=2, width=8), predictions), torch.randn(2, 3, 64, 64)


HOSTS = {"torchvision": torchvision_retinanet, "effdet": effdet}
# Of `tiny`. All formats take a minute for some of these, so each has one that is always tested.
LARGE_HOSTS = {
    "RT-DETR": "ONNX by tracing",
    "RT-DETRv2": "ONNX by tracing",
    "D-FINE": "ONNX by tracing",
    "Deformable DETR": "torch.export",
    "UperNet": "ONNX by tracing",
    "smp FPN": "torch.export",
    "smp UPerNet": "OpenVINO",
    "smp U-Net": "ONNX by tracing",
}
FAIL_WITHOUT_A_NECK_TOO = {("Deformable DETR", "ONNX by tracing"), ("smp UPerNet", "ONNX by tracing")}
