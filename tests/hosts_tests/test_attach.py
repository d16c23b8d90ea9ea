import pickle
from copy import deepcopy

import pytest
import timm
import torch
from torch import nn

from helpers import HAS_TORCHSCRIPT
from hosts_tests.support import open_gates
from weave_fusion import GatedNeck, attach_neck, remove_neck


class Stages(nn.Module):
    def __init__(self, pack=list):
        super().__init__()
        self.pack, self.convs = pack, nn.ModuleList([nn.Conv2d(3, 8, 2, 2), nn.Conv2d(8, 16, 2, 2)])

    def forward(self, x):
        return self.pack([x := conv(x) for conv in self.convs])


class Reader(nn.Module):
    def forward(self, *, maps):
        return maps


class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages, self.head = Stages(by_name), Reader()

    def forward(self, x):
        return self.head(maps=self.stages(x))


def by_name(levels):
    return {"p3": levels[0], "p2": levels[1]}  # Not in the order of their keys.


def with_masks(levels):
    return [(level, level > 0, "label") for level in levels]


@pytest.mark.parametrize("pack", [list, tuple, by_name, with_masks])
def test_the_maps_are_woven_where_they_are_and_the_rest_passes(pack):
    model, images = nn.Sequential(Stages(pack)).eval(), torch.randn(2, 3, 8, 8)
    levels, before = model(images), deepcopy(model[0])
    before.pack = list
    woven = open_gates(attach_neck(model, [8, 16], after="0"))(images)
    expected = model[0].weave(before(images))
    assert type(woven) is type(levels)
    if pack is with_masks:
        assert [label for *_, label in woven] == ["label"] * 2
        assert torch.equal(woven[1][1], levels[1][1])
        woven, pack = [level for level, *_ in woven], list
    torch.testing.assert_close(woven, pack(expected), rtol=0, atol=0)


def test_before_takes_keywords_and_skip_leaves_the_first_maps():
    model, maps = nn.ModuleDict({"head": Reader()}), [torch.randn(2, 8, side, side).double() for side in (8, 4, 2, 1)]
    model["other"] = nn.Linear(1, 1).double()  # The head has no weight to take a dtype from.
    woven = open_gates(attach_neck(model, [8, 8], before="head", skip=1)).head(maps=maps)
    assert [torch.equal(*pair) for pair in zip(woven, maps, strict=True)] == [True, False, False, True]


@pytest.mark.parametrize("container", ["Sequential", "timm"])
def test_a_module_that_calls_all_its_children_does_not_call_the_neck_again(container):
    if container == "timm":
        model = timm.create_model("test_resnet", features_only=True, out_indices=(3, 4))
        channels = model.feature_info.channels()
    else:
        model, channels = nn.Sequential(Stages()), [8, 16]
    images, keys = torch.randn(1, 3, 64, 64), list(model.state_dict())
    before = model.eval()(images)
    woven = open_gates(attach_neck(model, channels, after=""))(images)
    torch.testing.assert_close(woven, model.weave.neck(before), rtol=0, atol=0)
    assert list(remove_neck(model).state_dict()) == keys
    torch.testing.assert_close(model(images), before, rtol=0, atol=0)


@pytest.mark.parametrize("clone", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_neck_of_its_own(clone):
    model, images = Stages().eval(), torch.randn(1, 3, 8, 8)
    plain = model(images)
    copy = open_gates(clone(attach_neck(model, [8, 16], after="")))
    torch.testing.assert_close(model(images), plain, rtol=0, atol=0)
    torch.testing.assert_close(copy(images), open_gates(model)(images), rtol=0, atol=0)
    torch.testing.assert_close(remove_neck(copy)(images), plain, rtol=0, atol=0)
    assert not torch.equal(model(images)[0], plain[0])
    assert b"weave" not in pickle.dumps(copy)


@pytest.mark.parametrize("side", ["after", "before"])
def test_torch_compile_does_not_reuse_the_plain_models_graph(side):
    plain, images = Pipeline().eval(), torch.randn(1, 3, 8, 8)
    woven = open_gates(attach_neck(deepcopy(plain), [8, 16], **{side: "head"}))
    for model in (plain, woven, remove_neck(deepcopy(woven))):
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs TorchScript")
def test_torch_jit_script_refuses_instead_of_leaving_the_neck_out():
    model = attach_neck(nn.Identity(), [8, 16], after="", fusion="sum")
    with pytest.raises(torch.jit.frontend.NotSupportedError, match="variable number of arguments"):
        torch.jit.script(model)


def test_a_module_that_would_not_run_the_neck_is_refused():
    model = Stages()
    with pytest.raises(ValueError, match="'convs' has no forward"):
        attach_neck(model, [8, 16], after="convs")
    model.forward = model.forward
    with pytest.raises(ValueError, match="forward replaced"):
        attach_neck(model, [8, 16], after="")


def test_errors_name_the_cause_and_change_nothing(ultralytics):
    model = nn.Sequential(Stages())
    before = pickle.dumps(model)
    for options, error, message in [
        ({}, TypeError, "Name one module"),
        ({"after": "0", "before": "0"}, TypeError, "Name one module"),
        ({"after": "neck"}, ValueError, "no module 'neck'"),
        ({"after": "0", "skip": -1}, ValueError, "skip"),
        ({"after": "0", "divisor": 3}, ValueError, "divisor 3"),
    ]:
        with pytest.raises(error, match=message):
            attach_neck(model, [8, 16], **options)
        assert pickle.dumps(model) == before
    with pytest.raises(ValueError, match=r"takes 3, but.*\[\[1, 8, 4, 4\], \[1, 16, 2, 2\]\]"):
        attach_neck(model, [8, 16, 16], after="0")(torch.randn(1, 3, 8, 8))
    with pytest.raises(ValueError, match="already has a WMF neck"):
        attach_neck(model, [8, 16], after="")
    with pytest.raises(TypeError, match="use swap_neck"):
        attach_neck(ultralytics.YOLO("yolo11n.yaml"), [64, 128, 256], before="model.model.23")
    with pytest.raises(ValueError, match="own code calls its GatedNeck"):
        remove_neck(nn.Sequential(Stages(), GatedNeck([8, 16])))
