"""Judging a gated swap and undoing it, for the hosts that have no `save_pretrained`."""

from copy import deepcopy

import pytest
import torch
from effdet import create_model
from PIL import Image
from torch import nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from hosts_tests.support import calibrate, in_a_new_process, open_gates
from hosts_tests.tiny import TINY
from weave_fusion import GatedNeck, closed_gates, remove_neck, swap_neck, wmf_share
from weave_fusion.hosts.gated import gates_of

LEVELS = {"torchvision": 2, "effdet": 5, "ultralytics": 3}


@pytest.fixture(scope="module")
def images():
    return torch.rand(4, 3, 128, 128, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def hosts(ultralytics, images):
    torch.manual_seed(0)
    models = {
        "torchvision": resnet_fpn_backbone(backbone_name="resnet18", weights=None, returned_layers=[3, 4]),
        "effdet": create_model("efficientdet_d0", pretrained_backbone=False, image_size=(128, 128)),
        "ultralytics": ultralytics.nn.tasks.DetectionModel("yolo11n.yaml", verbose=False),
    }
    return {name: calibrate(model, images).requires_grad_(False) for name, model in models.items()}


def test_a_share_is_the_gated_updates_part_of_the_level():
    neck, levels = GatedNeck([8, 16]).eval(), [torch.randn(2, 8, 4, 4), torch.randn(2, 16, 2, 2)]
    nn.init.constant_(neck.gates[1].weight, 3.0)
    update = 3 * neck.widen[1](neck.neck(levels)[1]).detach()
    assert wmf_share(neck, levels) == [0, pytest.approx((update.norm() / (levels[1] + update).norm()).item())]
    assert wmf_share(torch.compile(neck, backend="eager"), levels=levels) == wmf_share(neck, levels)


@pytest.mark.parametrize("name", [*LEVELS, "RT-DETR", "smp UPerNet"])
def test_there_is_a_share_for_each_level_and_the_model_stays_as_it_was(name, hosts, images):
    model = swap_neck(deepcopy(hosts[name]) if name in hosts else calibrate(TINY[name](), images)).train()
    next(module for module in model.modules() if isinstance(module, nn.BatchNorm2d)).eval()
    assert wmf_share(model, images) == [0] * LEVELS.get(name, 3)
    state, modes = deepcopy(open_gates(model).state_dict()), [module.training for module in model.modules()]
    assert all(share > 1e-3 for share in wmf_share(model, images))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("name", LEVELS)
def test_closed_gates_give_the_host_and_open_again_after_an_error(name, hosts, images):
    model, inside = open_gates(swap_neck(deepcopy(hosts[name]))), []

    def validate():
        inside.append(model(images))
        with torch.inference_mode():
            model.double()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), closed_gates(model):
        validate()
    torch.testing.assert_close(inside[0], hosts[name](images), rtol=0, atol=0)
    assert all((gate.weight == 0.5).all() for gate in gates_of(model))


def test_a_yolo_object_predicts_with_the_gates_as_they_are_now(ultralytics, images):
    model, image = ultralytics.YOLO("yolo11n.yaml"), Image.effect_noise((64, 64), 30)
    calibrate(model.model, images)

    def boxes():
        return model.predict(image, imgsz=64, conf=0, device="cpu", verbose=False)[0].boxes.data

    plain = boxes()
    open_gates(swap_neck(model))
    woven = boxes()
    assert not torch.equal(woven, plain)
    assert wmf_share(model, images) == wmf_share(model.model, images)
    with closed_gates(model):
        assert torch.equal(boxes(), plain)
    assert torch.equal(boxes(), woven)
    with closed_gates(model):
        remove_neck(model)
    assert torch.equal(boxes(), plain)


def test_what_is_left_after_the_undo_is_the_host_and_opens_without_us(ultralytics, hosts, images, tmp_path):
    models = {name: open_gates(swap_neck(deepcopy(host))) for name, host in hosts.items()}
    remove_neck(nn.ModuleDict(models))  # Also from inside a wrapper.
    for name, host in hosts.items():
        assert repr(models[name]) == repr(host)
        assert list(models[name].state_dict()) == list(host.state_dict())
    assert (models["ultralytics"].yaml, models["ultralytics"].save) == (host.yaml, sorted(set(host.save)))
    torch.save((models, images), tmp_path / "models.pt")

    swap_neck(yolo := ultralytics.YOLO("yolo11n.yaml")).load(hosts["ultralytics"]).save(tmp_path / "woven.pt")
    remove_neck(ultralytics.YOLO(tmp_path / "woven.pt")).save(tmp_path / "plain.pt")
    code = """
        import efficientdet  # It makes effdet importable on every torch.
        from ultralytics import YOLO
        models, images = torch.load("models.pt", weights_only=False)
        result = {name: model(images) for name, model in models.items()}
        saved = YOLO("plain.pt").model
        rebuilt = type(saved)(saved.yaml, verbose=False)  # As its trainer does.
        rebuilt.load_state_dict(saved.state_dict())
        result["checkpoint"] = rebuilt.eval()(images)
    """
    expected = {name: host(images) for name, host in hosts.items()}
    expected["checkpoint"] = yolo.model.half().float().eval()(images)
    torch.testing.assert_close(in_a_new_process(code, tmp_path, without_us=True), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("call", [remove_neck, wmf_share, lambda model: closed_gates(model).__enter__()])
def test_a_model_without_gates_is_refused(call, hosts):
    for model in (hosts["torchvision"], swap_neck(deepcopy(hosts["torchvision"]), mode="replace", num_layers=1)):
        with pytest.raises(ValueError, match="has no gated neck"):
            call(model)
