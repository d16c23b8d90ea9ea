"""Compiles Triton kernels for a GPU that is not there. Needs a process of its own, without the interpreter."""

import re
import subprocess
import tempfile
from collections import Counter
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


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
