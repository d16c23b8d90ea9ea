"""Every Triton kernel compiles for real GPUs, whether or not one is here, and the compiled code is right."""

import json
import re
import subprocess
import sys

import pytest

from helpers import needs, slow

pytestmark = needs("triton")

SMALLEST_SHARED_MEMORY = 64 * 1024  # A T4's.
SIMULATE = """
import os, runpy, sys, weave_fusion
sys.dont_write_bytecode = True
sys.setdlopenflags(os.RTLD_LAZY)  # The simulator lacks cuStreamIsCapturing, which Triton 3.9 links but does not call.
if {is_weave2}:  # The simulator's check builds only the paper's node.
    node = weave_fusion.FusionNode
    weave_fusion.FusionNode = lambda channels, init: node(channels, "weave2")
sys.path.insert(0, {folder!r})
runpy.run_module("check_node")
"""


def run(*command):
    from offline_triton import environment_without_interpreter

    return subprocess.check_output([sys.executable, *command], env=environment_without_interpreter(), text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "channels", "dtype", "fusion"),
    [(90, 64, "bfloat16", "weave"), (75, 328, "float32", "weave"), (75, 160, "float16", "weave2")],
)
def test_kernels_compile_once_for_all_sizes(capability, channels, dtype, fusion):
    report = json.loads(run("-m", "offline_triton", json.dumps([capability, channels, dtype, fusion])))
    assert report["never launched"] == (["_transpose"] if channels == 328 else [])
    assert report["compiled for new sizes"] == []
    assert report["launches in a step"] == {"weave": 19, "weave2": 17}[fusion]
    for kernel in report["kernels"]:
        assert kernel["shared"] <= SMALLEST_SHARED_MEMORY, kernel
        assert kernel["stack"] == 0 if capability == 75 else kernel["registers"] <= 128, kernel
        assert not {"ATOM", "ATOMG", "RED", "REDG"} & kernel["instructions"].keys(), kernel
        if kernel["name"] in ("summarise", "replay", "differentiate") and channels == 64:
            assert (kernel["shared"], kernel["stack"]) == (0, 0), kernel


@pytest.mark.parametrize(("fusion", "sizes"), [slow("weave", "d_state=8,h=3,w=11"), ("weave2", "h=9,w=15")])
def test_the_compiled_code_in_both_orders_of_its_threads(shared, fusion, sizes):
    """The simulator prints a line for each case, and more for each race or stray access."""
    cases = [f"86,24,float32,1,train,b=1,{sizes},rev={order}" for order in (0, 1)]
    program = SIMULATE.format(folder=str(shared / "ptxsim"), is_weave2=fusion == "weave2")
    lines = run("-c", program, *cases).splitlines()
    assert len(lines) == len(cases), lines
    for line in lines:
        out, worst = map(float, re.search(r"train out (\S+) worst \S+ (\S+)", line).groups())
        assert out < 2e-3, line
        assert worst < 1e-2, line
