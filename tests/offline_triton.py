"""What compiling a node for a GPU that is not there shows. Needs a process of its own, without the interpreter."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from triton.runtime.jit import JITFunction

from benchmarks import offline
from weave_fusion import FusionNode, selective_scan, use_backend


def environment_without_interpreter():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [*Path(__file__).parents[:2], *filter(None, [environment.get("PYTHONPATH")])]
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def compile_launches(capability, work):
    return [launch.kernel for launch in offline.compile_launches(capability, work)]


def report(capability, channels, dtype, fusion):
    options = {"scans": 4} if channels > 64 and fusion == "weave" else {}
    dtype, node = getattr(torch, dtype), FusionNode(channels, fusion, **options)

    def step(batch, height, width):
        sizes = ((height, width), (2 * height, 2 * width))
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            out = node(*[torch.ones(batch, channels, *size, dtype=dtype) for size in sizes])
        out.sum().backward()

    def everything(batch, height, width):
        step(batch, height, width)
        if channels == 64 and fusion == "weave":
            u, B = (torch.ones(batch, count, 2 * width, dtype=dtype, requires_grad=True) for count in (32, 16))
            selective_scan(u, u, torch.ones(32, 16), B, B)

    with use_backend("triton"):
        kernels = set(compile_launches(capability, lambda: everything(2, 9, 15)))
        later = {
            k for size in [(1, 1, 2), (16, 16, 48)] for k in compile_launches(capability, partial(everything, *size))
        }
        launches = compile_launches(capability, lambda: step(2, 9, 15))
    package = "weave_kernels.triton." + "weave2" * (fusion == "weave2")
    modules = [module for name, module in sys.modules.items() if name.startswith(package)]
    defined = {
        x.__name__ for m in modules for x in vars(m).values() if isinstance(x, JITFunction) and x.do_not_specialize
    }
    return {
        "kernels": [offline.resources(kernel)._asdict() for kernel in kernels],
        "never launched": sorted(defined - {kernel.name for kernel in kernels}),
        "compiled for new sizes": [kernel.name for kernel in later - kernels],
        "launches in a step": len(launches),
    }


if __name__ == "__main__":
    print(json.dumps(report(*json.loads(sys.argv[1]))))
