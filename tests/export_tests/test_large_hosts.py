"""The matrix for transformers and segmentation-models-pytorch. `EVERY_FORMAT=1` runs all of it, in minutes."""

import os

import pytest
import torch

from export_tests.formats import QUICK_FORMATS, assert_files_compute, write_files
from export_tests.hosts import FAIL_WITHOUT_A_NECK_TOO, LARGE_HOSTS, tiny
from hosts_tests.support import calibrate, open_gates


@pytest.mark.parametrize("host", LARGE_HOSTS)
def test_large_host(host, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # ONNX has no operator for its assertions.
    formats = QUICK_FORMATS if os.environ.get("EVERY_FORMAT") else [LARGE_HOSTS[host]]
    formats = [name for name in formats if (host, name) not in FAIL_WITHOUT_A_NECK_TOO]
    model, images = tiny(host)
    calibrate(open_gates(model), images)
    files = write_files(model, (images,), tmp_path, formats)
    assert_files_compute(model, files, tmp_path, [(torch.randn_like(images),)], 1e-3)
