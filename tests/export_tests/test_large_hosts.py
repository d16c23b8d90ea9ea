"""The matrix for transformers and segmentation-models-pytorch."""

import pytest
import torch

from export_tests.formats import assert_files_compute, at_least, write_files
from export_tests.hosts import FAIL_WITHOUT_A_NECK_TOO, LARGE_HOSTS, tiny
from helpers import slow
from hosts_tests.support import calibrate, open_gates


@pytest.mark.parametrize("host", [x if x in ("RT-DETR", "smp UPerNet") else slow(x) for x in LARGE_HOSTS])
def test_large_host(host, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # ONNX has no operator for its assertions.
    formats = [name for name in at_least(LARGE_HOSTS[host]) if (host, name) not in FAIL_WITHOUT_A_NECK_TOO]
    model, images = tiny(host)
    calibrate(open_gates(model), images)
    files = write_files(model, (images,), tmp_path, formats)
    assert_files_compute(model, files, tmp_path, [(torch.randn_like(images),)], 1e-3)
