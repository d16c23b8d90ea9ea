from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from effdet import DetBenchPredict, DetBenchTrain, EfficientDet, get_efficientdet_config

from helpers import slow
from hosts_tests.support import MODES, assert_same, calibrate, count, open_gates, run_onnx, without_gradient
from weave_fusion import WMF, swap_neck

SMALL = {"backbone_name": "test_efficientnet", "backbone_args": {}, "num_classes": 2, "max_detection_points": 100}


def build(name="efficientdet_d0", **changes):
    config = get_efficientdet_config(name)
    config.update({"image_size": (128, 256), **changes})
    return EfficientDet(config, pretrained_backbone=False)


def wmfs(model):
    return [module for module in model.modules() if isinstance(module, WMF)]


def test_d0_has_the_papers_size():
    model = build()
    assert count(model) == 3_877_763
    replaced = swap_neck(deepcopy(model), mode="replace")
    swap_neck(model)
    assert [count(wmf) for wmf in wmfs(model)] == [15_488] * 24
    assert count(model) == 3_877_763 + 24 * (15_488 + 2 + 64) == 4_251_059
    # The nine skip weights go, and so do the two projections that only a skip input used.
    assert count(replaced) == 3_877_763 + 24 * 15_488 - 9 - (112 + 2) * 64 - (320 + 2) * 64 == 4_221_562


@pytest.mark.parametrize("size", ["d1", "d2", "d4", "d7x", "lite0"])
def test_other_sizes_get_a_wmf_at_each_node_and_keep_their_outputs(size):
    model = build(f"tf_efficientdet_{size}", **SMALL, image_size=(256, 256), box_class_repeats=1).eval()
    features = model.backbone(torch.randn(1, 3, 256, 256))
    with torch.no_grad():
        before = model.fpn(list(features))
        after = swap_neck(model).fpn(list(features))
    config = model.config
    assert [wmf.channels for wmf in wmfs(model)] == [config.fpn_channels] * config.fpn_cell_repeats * 2 * (
        len(before) - 1
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("topology", ["bifpn_fa", "bifpn_attn", "bifpn_sum", "pan_fa", "qufpn_fa"])
@pytest.mark.parametrize("mode", MODES)
def test_every_topology_trains_in_its_bench(topology, mode):
    model, images = build(**SMALL, fpn_name=topology, fpn_cell_repeats=1), torch.randn(2, 3, 128, 256)
    for name, weight in model.named_parameters():
        if name.endswith("edge_weights"):
            weight.data.uniform_(-0.2, 2)
    before = calibrate(model, images)(images)
    bench = swap_neck(DetBenchTrain(model), mode=mode)
    if mode == "gated":
        torch.testing.assert_close(model(images), before, rtol=0, atol=0)
    target = {"bbox": torch.tensor([[[8.0, 8.0, 70.0, 90.0]]] * 2), "cls": torch.ones(2, 1)}
    loss = bench.train()(images, target)["loss"]
    loss.backward()
    assert loss.isfinite()
    assert without_gradient(bench) == []
    assert DetBenchPredict(model).eval()(images).shape == (2, 100, 6)


def test_a_replaced_node_is_the_papers():
    model = swap_neck(build(**SMALL), mode="replace").eval()
    node = model.fpn.cell[1].fnode[4]  # P4 on the way up, from the skip (1), the top-down P4 (7) and P3 (8).
    levels = {7: torch.randn(1, 64, 8, 16), 8: torch.randn(1, 64, 16, 32)}
    weight = 1 / (2 + 1e-4)
    fused = node.combine.weave.fusion(F.silu(weight * levels[7]), F.silu(weight * F.max_pool2d(levels[8], 3, 2, 1)))
    torch.testing.assert_close(node(levels), node.after_combine.conv(fused))


def test_host_checkpoints_load_after_a_gated_swap_and_keys_stay_fixed():
    missing, unexpected = swap_neck(build(**SMALL)).load_state_dict(build(**SMALL).state_dict(), strict=False)
    assert unexpected == []
    assert {key.split(".")[6] for key in missing} == {"weave", "gate"}
    assert {f"fpn.cell.2.fnode.7.combine.{key}" for key in ("gate.weight", "weave.fusion.mix.bias")} < set(missing)


@pytest.mark.parametrize("mode", [slow("gated"), "replace"])
def test_compiles_and_exports(mode, tmp_path):
    model, images = build(**SMALL, fpn_cell_repeats=1, num_levels=3, max_level=5), torch.randn(2, 3, 128, 256)
    model = calibrate(open_gates(swap_neck(model, mode=mode)), images)
    with torch.no_grad():
        expected = model(images)
        assert_same(torch.compile(model, fullgraph=True, backend="eager")(images), expected)
    torch.onnx.export(model, (images,), tmp_path / "model.onnx", dynamo=False)
    assert_same(run_onnx(tmp_path / "model.onnx", images), expected)
