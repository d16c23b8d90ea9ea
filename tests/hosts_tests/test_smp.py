import pytest
import torch

from hosts_tests.support import without_gradient
from hosts_tests.tiny import segmenter
from weave_fusion import swap_neck
from weave_fusion.hosts.gated import gates_of
from weave_fusion.hosts.segmentation_models_pytorch import ARCHITECTURES


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_keeps_its_outputs_and_trains_behind_a_frozen_encoder(architecture):
    side = 128 if architecture == "PAN" else 64
    model, images = segmenter(architecture).eval(), torch.rand(2, 3, side, side)
    before = model(images)
    assert torch.equal(swap_neck(model, levels=4, width=16)(images), before)
    model.train().freeze_encoder()
    model(images).square().mean().backward()
    assert [key for key in without_gradient(model) if ".weave." in key] == []
    assert [bool(gate.weight.grad.any()) for gate in gates_of(model)] == [True] * 4


@pytest.mark.parametrize(
    ("encoder", "options", "widths"),
    [
        ("resnet18", {}, (128, 256, 512)),
        ("mit_b0", {}, (64, 160, 256)),  # Its second map has no channels.
        ("resnet18", {"encoder_depth": 3, "decoder_channels": [8] * 3}, (64, 128)),
    ],
)
def test_the_neck_takes_the_coarsest_maps(encoder, options, widths):
    model, images = segmenter("Unet", encoder, **options).eval(), torch.rand(1, 3, 64, 64)
    before = model.predict(images)
    assert torch.equal(swap_neck(model).predict(images), before)
    assert (model.decoder.weave.neck.in_channels, model.decoder.weave.neck.out_channels) == (widths, 64)


def test_what_cannot_work_is_refused():
    with pytest.raises(TypeError, match=r"whole pyramid.*got PSPNet"):
        swap_neck(segmenter("PSPNet"))
    for options, message in [
        ({"mode": "replace"}, "use mode='gated'"),
        ({"levels": 5}, "levels must be 2 to 4"),
        ({"width": 0}, "width must be at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            swap_neck(segmenter("Unet"), **options)
