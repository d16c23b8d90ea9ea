"""Every Triton kernel compiles for real GPUs, whether or not one is here."""

import json
import subprocess
import sys

import pytest

from helpers import needs

pytestmark = needs("triton")

SMALLEST_SHARED_MEMORY = 99 * 1024  # Of the consumer GPUs of compute capability 8.6 and 8.9.


@pytest.mark.parametrize(
    ("capability", "channels", "dtype", "tf32"),
    [(90, 64, "float32", True), (80, 88, "bfloat16", False), (80, 256, "float16", True)],
)
def test_kernels_compile_once_for_all_sizes(capability, channels, dtype, tf32):
    from offline_triton import environment_without_interpreter

    command = [sys.executable, "-m", "offline_triton", json.dumps([capability, channels, dtype, tf32])]
    report = json.loads(subprocess.check_output(command, env=environment_without_interpreter()))
    assert report["never launched"] == []
    assert report["compiled for new sizes"] == []
    assert report["launches at inference"] == ["enter", "project", "summarise", "carry", "replay", "finish"]
    for kernel in report["kernels"]:
        assert kernel["shared"] <= SMALLEST_SHARED_MEMORY, kernel
        assert not {"ATOM", "ATOMG", "RED", "REDG"} & kernel["instructions"].keys(), kernel
        if kernel["name"] in ("summarise", "replay") and channels == 64:
            assert (kernel["shared"], kernel["stack"], kernel["instructions"].get("SHFL")) == (0, 0, None), kernel
