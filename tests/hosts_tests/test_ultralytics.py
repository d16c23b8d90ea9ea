import pickletools
import subprocess
import sys
import zipfile
from copy import deepcopy

import pillow_heif
import pytest
import torch
from PIL import Image

from hosts_tests.support import MODES, QUICK, assert_same, calibrate, count, open_gates, run_onnx
from weave_fusion import WMF, swap_neck
from weaveface.images import read_size

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


@pytest.fixture
def data(yolo_data):
    return yolo_data()


def mixes(network):
    return torch.cat([module.mix.weight.flatten() for module in network.modules() if isinstance(module, WMF)])


@pytest.mark.parametrize("name", ["yolov8n-p2", "yolov10n", "yolo26n", "yolo11n-seg"])
@pytest.mark.parametrize("mode", MODES)
def test_the_trainers_rebuild_computes_what_the_swapped_model_does(ultralytics, name, mode):
    model, images = ultralytics.YOLO(f"{name}.yaml"), torch.rand(2, 3, 64, 96)
    network = calibrate(model.model, images)
    before = network(images)
    swap_neck(model, mode=mode, num_layers=1)
    if mode == "gated":
        torch.testing.assert_close(network(images), before, rtol=0, atol=0)
    rebuilt = type(network)(network.yaml, verbose=False).eval()
    rebuilt.load_state_dict(open_gates(network).state_dict())
    torch.testing.assert_close(rebuilt(images), network(images), rtol=0, atol=0)
    assert torch.equal(rebuilt.stride, network.stride)
    for ours, theirs in zip(network.model, rebuilt.model, strict=True):
        assert (ours.i, ours.f, ours.np) == (theirs.i, theirs.f, theirs.np)
    assert sum(layer.np for layer in network.model) == count(network)


@pytest.mark.parametrize("mode", MODES)
def test_train_val_predict_save_and_load(ultralytics, data, mode):
    model = swap_neck(ultralytics.YOLO("yolo11n.yaml"), mode=mode, num_layers=1)
    start = mixes(open_gates(model.model)).detach()
    model.train(data=data, epochs=1, optimizer="AdamW", lr0=1e-3, warmup_epochs=0, project="runs", **QUICK)
    # One AdamW step moves a weight by at most the rate: so these are the swapped weights, trained.
    assert 5e-4 < (mixes(model.model) - start).abs().max() < 1.2e-3
    assert "metrics/mAP50(B)" in model.val(data=data, **QUICK).results_dict
    model.save("saved.pt")
    found = [
        detector.predict("images/0.png", imgsz=64, conf=0, device="cpu")[0].boxes.data
        for detector in (model, ultralytics.YOLO("saved.pt"))
    ]
    assert len(found[0])
    assert torch.equal(*found)


@pytest.mark.slow
def test_a_process_that_never_swapped_resumes_the_run(ultralytics, data):
    def interrupt(trainer):
        raise KeyboardInterrupt

    ultralytics.YOLO("yolo26n.yaml").save("host.pt")
    model = swap_neck(ultralytics.YOLO("host.pt"))
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.train(data=data, epochs=2, optimizer="MuSGD", project="runs", **QUICK)
    last = model.trainer.last
    code = f"from ultralytics import YOLO; YOLO({str(last)!r}).train(resume=True)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    resumed = ultralytics.YOLO(last)
    assert resumed.ckpt["train_results"]["epoch"] == [1, 2]
    torch.testing.assert_close(mixes(resumed.model), mixes(model.trainer.model), rtol=0, atol=0.01)


def test_checkpoints_name_fixed_classes_and_keys(ultralytics):
    swap_neck(ultralytics.YOLO("yolo11n.yaml")).save("saved.pt")
    with zipfile.ZipFile("saved.pt") as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {name for operation, name, _ in pickletools.genops(pickled) if operation.name == "GLOBAL"}
    assert {name.removeprefix("weave_fusion.") for name in names if name.startswith("weave_fusion")} == {
        "hosts.gated Gate",
        "hosts.gated GatedNeck",
        "hosts.ultralytics Blueprint",
        "hosts.ultralytics Sources",
        "modules.layout ChannelNorm",
        "modules.necks WeaveBiFPN",
        "modules.necks _Layer",
        "modules.node FusionNode",
        "modules.projection Projection",
        "modules.ss2d SS2D",
        "modules.ss2d PartialSS2D",
        "modules.wmf WMF",
    }
    network = ultralytics.YOLO("saved.pt").model
    assert {"model.23.weave.gates.2.weight", "model.23.weave.widen.2.weight"} < set(network.state_dict())
    assert network.yaml["head"][-5][3] == [{"gated": True, "channels": [64, 128, 256]}]


def test_a_predictor_from_before_the_swap_is_not_reused(ultralytics):
    model, image = ultralytics.YOLO("yolo11n.yaml"), Image.effect_noise((64, 64), 30)
    model.predict(image, imgsz=64, device="cpu")
    swap_neck(model).predict(image, imgsz=64, device="cpu")
    assert any(isinstance(module, WMF) for module in model.predictor.model.model.modules())


@pytest.mark.slow
def test_half_compile_and_export(ultralytics):
    model, images = swap_neck(ultralytics.YOLO("yolo11n.yaml")), torch.rand(8, 3, 64, 64)
    network = calibrate(open_gates(model.model), images)
    with torch.no_grad():
        expected = network(images)[0]
        halved = deepcopy(network).half()(images[:1].half())[0]
        assert halved.dtype == torch.float16
        assert halved.isfinite().all()
        assert_same(torch.compile(network, fullgraph=True, backend="eager")(images)[0], expected)
    options = {"imgsz": 64, "batch": 8, "device": "cpu"}
    assert_same(run_onnx(model.export(format="onnx", simplify=False, **options), images), [expected])


def test_models_and_options_that_cannot_work_are_refused(ultralytics):
    with pytest.raises(TypeError, match="got ClassificationModel"):
        swap_neck(ultralytics.YOLO("yolo11n-cls.yaml"))
    with pytest.raises(TypeError, match="got RTDETRDetectionModel"):
        swap_neck(ultralytics.RTDETR("yolov8n-rtdetr.yaml"))
    with pytest.raises(TypeError, match="Pass that object instead"):
        swap_neck(ultralytics.YOLO("yolo11n.yaml").model)
    with pytest.raises(TypeError, match="top level of a module"):
        swap_neck(ultralytics.YOLO("yolo11n.yaml"), fusion=lambda channels: WMF(channels))


def test_weaveface_reads_heic_through_ultralytics_own_image_open(ultralytics, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "open", ultralytics.utils.patches.image_open)
    pillow_heif.from_pillow(Image.new("RGB", (64, 48))).save(tmp_path / "a.heic")
    assert read_size(tmp_path / "a.heic") == (64, 48)
