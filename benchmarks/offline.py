"""Compiles Triton kernels for a GPU that is not there. Needs a process without Triton's interpreter."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]


class Resources(NamedTuple):
    name: str
    registers: int
    stack: int  # Bytes of spilled registers.
    shared: int
    warps: int
    instructions: Counter[str]
    loops: list[int]  # The instructions in each.


def compile_launches(capability: int, work: Callable[[], object]) -> list[Launch]:
    """Calls `work` on CPU tensors, compiling each kernel that it launches instead of running it."""
    launches, run = [], JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )

    def compile_only(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        launches.append(Launch(run(kernel, *arguments, warmup=True, **options), arguments))

    with (
        patch.object(JITFunction, "run", compile_only),
        patch("weave_fusion.ops.backends._is_interpreted", return_value=True),
    ):
        work()
    return launches


def resources(kernel: Any) -> Resources:
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = subprocess.check_output([tools.nvdisasm.path, "-c", cubin.name], text=True, stderr=subprocess.DEVNULL)
    names, labels, loops = list[str](), dict[str, int](), []
    for label, name, operands in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(\w+)(.*)", code, re.M):
        if label:
            labels[label] = len(names)
            continue
        names.append(name)
        if name == "BRA" and (target := re.search(r"\.L_x_\d+", operands)) and target[0] in labels:
            loops.append(len(names) - labels[target[0]])
    registers, stack = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
    shared, warps = kernel.metadata.shared, kernel.metadata.num_warps
    return Resources(kernel.name, registers, stack, shared, warps, Counter(names), [x for x in loops if x > 1])
