"""What the GPU path costs, counted without a GPU. The host's times need ptxsim, a stand-in driver, in ../shared."""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from itertools import product
from math import prod
from multiprocessing import get_context
from typing import Any

import torch
import typer
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

from benchmarks.harness import ROOT, machine, publish
from benchmarks.offline import Resources, compile_launches, resources
from benchmarks.scan import STATES, Case, forward_and_backward, make_inputs
from weave_fusion import FusionNode, WeaveBiFPN, use_backend
from weave_fusion.ops.scan import scan
from weave_kernels.triton import chunks

PTXSIM = ROOT.parent / "shared" / "ptxsim"
FUSED = ("weave", "weave2")
H100, T4 = 90, 75
BATCH, SIZE = 32, 80  # WeaveFace's finest node in training.
# Of PyTorch's operators, these launch nothing themselves.
_FREE = ("empty", "view", "as_strided", "detach", "slice", "split", "narrow", "clone", "contiguous", "reshape")


def node_step(channels: int, fusion: str, dtype: torch.dtype, batch: int = 1) -> Callable[[], object]:
    node = FusionNode(channels, fusion)
    shapes = [(batch, size, size, channels) for size in (SIZE, SIZE // 2)]
    maps = [torch.empty(shape, dtype=dtype).permute(0, 3, 1, 2).requires_grad_() for shape in shapes]

    def step() -> None:
        with use_backend("triton"), torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            out = node(*maps)
        torch.autograd.grad(out, [*maps, *node.parameters()], out.detach())

    return step


def _bytes_given(arguments: Any) -> int:
    """Memory that several arguments share counts once."""
    total = reached = 0
    for start, size in sorted((x.data_ptr(), x.nbytes) for x in tree_leaves(arguments) if isinstance(x, Tensor)):
        total, reached = total + max(start + size - max(start, reached), 0), max(reached, start + size)
    return total


def training_step() -> list[dict[str, Any]]:
    rows = []
    for fusion, dtype in product(FUSED, (torch.float32, torch.bfloat16)):
        step = node_step(64, fusion, dtype, BATCH)
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
            launches = compile_launches(H100, step)
        others = [x for x in trace.events() if x.name.startswith("aten::") and not any(n in x.name for n in _FREE)]
        touched = sum(_bytes_given(launch.arguments) for launch in launches)
        touched += sum(dtype.itemsize * prod(shape) for event in others for shape in event.input_shapes)
        counts = {"Triton's launches": len(launches), "PyTorch's": len(others)}
        rows.append(
            {"fusion": fusion, "dtype": str(dtype)[6:], **counts, "KB a pixel": touched / (BATCH * SIZE**2) / 1e3}
        )
    return rows


def scan_instructions() -> list[dict[str, Any]]:
    inputs = make_inputs(Case(1, 64, 32), "cpu")
    with use_backend("triton"):
        launches = compile_launches(
            H100, lambda: forward_and_backward(lambda *x: scan(inputs.with_tensors(x))[0], inputs.tensors)()
        )
    row = {}
    for name, kernels in (("forward", launches[:3]), ("backward", launches[6:])):
        tokens = {"summarise": chunks.UNROLL, "replay": chunks.UNROLL, "differentiate": chunks.BACKWARD_UNROLL}
        found = [resources(x.kernel) for x in kernels if x.kernel.name in tokens]
        row[f"{name}, instructions an update"] = sum(sum(x.loops) / tokens[x.name].value for x in found) / STATES
    return [row]


def occupancy(kernel: Resources, capability: int) -> float:
    """The share of a multiprocessor's warps that can be resident."""
    warps, programs, shared = (32, 16, 64 << 10) if capability == T4 else (64, 32, 228 << 10)
    by_registers = 65536 // (32 * kernel.warps * -(-kernel.registers // 8) * 8)
    return min(min(programs, by_registers, shared // (kernel.shared + 1024)) * kernel.warps / warps, 1.0)


def registers(capability: int, dtype: torch.dtype) -> list[dict[str, Any]]:
    rows = []
    for fusion in FUSED:
        steps = [node_step(width, fusion, dtype) for width in (64, 160, 256)]
        kernels = [resources(launch.kernel) for step in steps for launch in compile_launches(capability, step)]
        least, most = min(occupancy(x, capability) for x in kernels), max(x.stack for x in kernels)
        described = {"card": f"sm_{capability}", "dtype": str(dtype)[6:], "fusion": fusion}
        rows.append(described | {"least occupancy": f"{least:.0%}", "most bytes spilled": most})
    return rows


def host_time() -> list[dict[str, Any]]:
    """The stand-in driver returns at once. The maps are tiny, so PyTorch's CPU kernels stand for its launches."""
    sys.path.insert(0, str(PTXSIM))
    sys.dont_write_bytecode = True
    sys.setdlopenflags(os.RTLD_LAZY)  # It lacks cuStreamIsCapturing, which Triton 3.9 links but does not call.
    import ptxsim

    ptxsim.install(H100, execute=False)
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    maps = [torch.randn(2, size, size, 16).permute(0, 3, 1, 2) for size in (4, 2, 1)]
    necks, rows = {name: WeaveBiFPN([16] * 3, fusion=name) for name in ("sum", *FUSED)}, []

    def seconds(neck: WeaveBiFPN, training: bool) -> float:
        start = time.thread_time()
        with use_backend("triton"), torch.set_grad_enabled(training):
            levels = neck(maps)
        if training:
            neck.zero_grad()
            torch.autograd.backward(levels, [x.detach() for x in levels])
        return time.thread_time() - start

    for training in (False, True):
        turns = [[seconds(neck.train(training), training) for neck in necks.values()] for _ in range(100)]
        best = dict(zip(necks, map(min, zip(*turns, strict=True)), strict=True))
        ratios = {f"{name} / sum": best[name] / best["sum"] for name in FUSED}
        rows.append({"step": "training" if training else "inference", "sum neck, ms": best["sum"] * 1e3, **ratios})
    return rows


def _alone(measure: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """A process compiles for one card."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure).result()


def main() -> None:
    note = f"Compiled by Triton {version('triton')}."
    publish("kernels.md", "counts-step", "offline", _alone(training_step), note)
    publish("kernels.md", "counts-scan", "offline", _alone(scan_instructions), note)
    cards = ((H100, torch.bfloat16), (H100, torch.float32), (T4, torch.float16), (T4, torch.float32))
    rows = [row for card in cards for row in _alone(partial(registers, *card))]
    publish("kernels.md", "counts-registers", "offline", rows, note)
    if PTXSIM.is_dir():
        publish("kernels.md", "counts-host", "offline", _alone(host_time), f"Measured on {machine('cpu')}.")
    else:
        print(f"The host's times are left out, since {PTXSIM} is not there.")


if __name__ == "__main__":
    typer.run(main)
