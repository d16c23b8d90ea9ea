"""Every host in every format and runtime, with its gates open, loaded where the library cannot be imported."""

from pathlib import Path

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torchvision.transforms.functional import to_tensor

from export_tests.formats import QUICK_FORMATS, READ_ONNX, TRACED, Flat, assert_files_compute, at_least, write_files
from export_tests.hosts import HOSTS
from helpers import HAS_TORCHSCRIPT, perturbed, slow
from hosts_tests.support import calibrate, open_gates
from weave_fusion import WMF, WMF2, swap_neck
from weaveface import Config, WeaveFace
from weaveface.export import export_onnx
from weaveface.model.network import Candidates


@pytest.mark.parametrize("host", ["torchvision", slow("effdet")])
def test_host(host, tmp_path):
    model, images = HOSTS[host]()
    calibrate(open_gates(model), images)
    files = write_files(model, (images,), tmp_path, at_least(*TRACED))
    assert_files_compute(model, files, tmp_path, [(torch.randn_like(images),)], 1e-3)


@pytest.mark.parametrize(
    ("name", "fusion", "neck"), [("yolo11n", "weave2", "bifpn"), slow("yolo11n-seg", "weave", "fpn")]
)
def test_ultralytics_own_exports(ultralytics, name, fusion, neck, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo = to_tensor(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((96, 96)))[None]
    yolo = swap_neck(ultralytics.YOLO(f"{name}.yaml"), fusion=fusion, neck=neck)
    calibrate(open_gates(yolo.model), torch.cat([photo, photo.flip(2), photo.mT, torch.rand(5, 3, 96, 96)]))

    def export(**options):
        return Path(yolo.export(imgsz=96, device="cpu", **options)).resolve()

    onnx = export(format="onnx")
    files = [(runtime, onnx) for runtime in READ_ONNX]
    if HAS_TORCHSCRIPT:  # Ultralytics needs it for both.
        files += [("OpenVINO", export(format="openvino") / f"{name}.xml")]
        files += [("TorchScript", export(format="torchscript"))]
    # The first output is the predictions, with a segmenter's prototypes.
    assert_files_compute(Flat(yolo.model, lambda model, x: model(x)[0]), files, tmp_path, [(photo,)], 1e-3)


@pytest.mark.slow
def test_weaveface(tmp_path):
    network = perturbed(WeaveFace(Config(neck="fpn", scans=1)))
    model, rgb = Flat(Candidates(network)), torch.randint(256, (2, 1, 64, 96, 3), dtype=torch.uint8)
    calibrate(model, torch.randint(256, (4, 64, 96, 3), dtype=torch.uint8))
    files = write_files(model, (rgb[0],), tmp_path, QUICK_FORMATS)
    export_onnx(network, tmp_path / "command.onnx")
    files += [(runtime, tmp_path / "command.onnx") for runtime in READ_ONNX]
    assert_files_compute(model, files, tmp_path, [(rgb[1],)], 1e-3)


@pytest.mark.slow
def test_compiled_ahead_of_time(tmp_path):
    both = torch.nn.ModuleList([WMF(8, scans=1, d_state=4), WMF2(8)])
    wmf, maps = Flat(perturbed(both), lambda both, *x: [each(*x) for each in both]), tuple(torch.randn(2, 1, 8, 4, 6))
    files = write_files(wmf, maps, tmp_path, ["AOTInductor"])
    assert_files_compute(wmf, files, tmp_path, [tuple(torch.randn(2, 1, 8, 4, 6))])
