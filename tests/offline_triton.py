"""Compiles Triton kernels for a GPU that is not there. Needs a process of its own, without the interpreter."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from weave_fusion import FusionNode, selective_scan, use_backend
from weave_fusion.ops import backends


def environment_without_interpreter():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return environment | {"PYTHONPATH": str(Path(__file__).parent)}


def compile_launches(capability, work):
    """Calls `work`, compiling each kernel that it launches instead of running it. Returns the compiled kernels."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled, launch = [], JITFunction.run
    JITFunction.run = lambda kernel, *args, warmup, **options: compiled.append(
        launch(kernel, *args, warmup=True, **options)
    )
    try:
        work()
    finally:
        JITFunction.run = launch
    return compiled


def describe(kernel):
    """The resources that a compiled kernel uses, and a count of its machine instructions."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, cubin.name], text=True, stderr=subprocess.DEVNULL
        )
    return {
        "name": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "instructions": Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?([A-Z0-9]+)", code)),
    }


def report(capability, channels, dtype, tf32):
    backends._is_interpreted = lambda *_: True  # Lets CPU tensors through to the launchers.
    torch.backends.cudnn.allow_tf32, dtype = tf32, getattr(torch, dtype)
    node = FusionNode(channels, scans=4 if channels == 88 else 2, dtype=dtype)

    def maps(batch, height, width):
        sizes = ((height, width), (2 * height, 2 * width))
        return [torch.ones(batch, channels, *size, dtype=dtype) for size in sizes]

    @torch.no_grad()
    def infer(*size):
        node.eval()(*maps(*size)[::-1])

    def everything(batch, height, width):
        infer(batch, height, width)
        node.train()(*maps(batch, height, width)).sum().backward()
        u, B = (torch.ones(batch, count, 2 * width, dtype=dtype, requires_grad=True) for count in (channels // 2, 16))
        selective_scan(u, u, torch.ones(channels // 2, 16), B, B).sum().backward()

    with use_backend("triton"):
        kernels = set(compile_launches(capability, lambda: everything(2, 3, 5)))
        later = {
            k for size in [(1, 1, 1), (16, 16, 48)] for k in compile_launches(capability, partial(everything, *size))
        }
        inference = compile_launches(capability, lambda: infer(2, 3, 5))
    modules = [module for name, module in sys.modules.items() if name.startswith("weave_kernels.triton.")]
    defined = {
        x.__name__ for m in modules for x in vars(m).values() if isinstance(x, JITFunction) and x.do_not_specialize
    }
    return {
        "kernels": [describe(kernel) for kernel in kernels],
        "never launched": sorted(defined - {kernel.name for kernel in kernels}),
        "compiled for new sizes": [kernel.name for kernel in later - kernels],
        "launches at inference": [kernel.name for kernel in inference],
    }


if __name__ == "__main__":
    print(json.dumps(report(*json.loads(sys.argv[1]))))
