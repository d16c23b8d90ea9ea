"""The smallest models of transformers and segmentation-models-pytorch that still have every part."""

from functools import partial

import segmentation_models_pytorch as smp
import torch
import transformers

WIDTHS = [8, 16, 24, 32]
DETR = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 6, "num_labels": 3,
}  # fmt: skip
REAL_TIME = {**DETR, "encoder_hidden_dim": 32, "encoder_in_channels": WIDTHS[1:], "decoder_in_channels": [32] * 3}


def resnet(stages):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=WIDTHS, depths=[1] * 4, layer_type="basic", out_indices=stages
    )


def detector(model_class, **options):
    model_class = getattr(transformers, model_class)
    return model_class(model_class.config_class(backbone_config=resnet([2, 3, 4]), **options))


def upernet():
    options = {"hidden_size": 16, "auxiliary_in_channels": 24, "auxiliary_channels": 8, "pool_scales": [1, 2]}
    config = transformers.UperNetConfig(backbone_config=resnet([1, 2, 3, 4]), num_labels=3, **options)
    return transformers.UperNetForSemanticSegmentation(config)


def segmenter(architecture, encoder_name="tu-test_resnet", **options):
    return getattr(smp, architecture)(encoder_name, encoder_weights=None, classes=3, **options)


TRANSFORMERS = {
    "RT-DETR": partial(detector, "RTDetrForObjectDetection", **REAL_TIME, num_denoising=4),
    "RT-DETRv2": partial(detector, "RTDetrV2ForObjectDetection", **REAL_TIME, num_denoising=4),
    "D-FINE": partial(detector, "DFineForObjectDetection", **REAL_TIME, num_denoising=4),
    "Deformable DETR": partial(detector, "DeformableDetrForObjectDetection", **DETR),
    "UperNet": upernet,
}
SMP = {
    "smp FPN": partial(segmenter, "FPN", decoder_pyramid_channels=16, decoder_segmentation_channels=32),
    "smp UPerNet": partial(segmenter, "UPerNet", decoder_channels=16),
    "smp U-Net": partial(segmenter, "Unet", decoder_channels=[8] * 5),
}
TINY = TRANSFORMERS | SMP


def scores(model, images):
    output = model(images)
    return getattr(output, "logits", output)


def labels_for(name):
    """One image's, in the form that transformers' models take."""
    if name == "UperNet":
        return torch.randint(3, (64, 64))
    return {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.3, 0.4]])}
