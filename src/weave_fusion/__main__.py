"""Prints the versions and each device's back end, checks it against the definition, and times it."""

import argparse
import copy
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import distributions
from statistics import median

import torch
from torch import Tensor, nn

import weave_fusion as wf
from weave_fusion.ops import backends

PACKAGES = ("torch", "numba", "llvmlite", "numpy", "triton", "mamba-ssm")
TOLERANCE = 1e-3


def _devices() -> Iterator[torch.device]:
    yield torch.device("cpu")
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        yield from (torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count()))


def _cases() -> dict[str, tuple[nn.Module, list[tuple[int, ...]]]]:
    return {
        "scan": (wf.SS2D(32, scans=4, init="mamba"), [(2, 32, 9, 13)]),
        "node, up": (wf.FusionNode(64), [(2, 64, 9, 13), (2, 64, 5, 7)]),
        "node, down": (wf.FusionNode(64), [(2, 64, 5, 7), (2, 64, 9, 13)]),
        "weave2": (wf.FusionNode(64, "weave2"), [(2, 64, 9, 13), (2, 64, 5, 7)]),
        "DCNv3": (wf.DCNv3(32, 16), [(2, 9, 13, 32)]),
        "CBAM": (wf.ResidualCBAM(32), [(2, 32, 9, 13)]),
    }


def _results(module: nn.Module, maps: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The outputs at inference and in training, and the gradients."""
    maps = [x.to(next(module.parameters()), copy=True).requires_grad_() for x in maps]
    with torch.no_grad():
        inferred = module.eval()(*maps)
    out = module.train()(*maps)
    return [inferred, out], torch.autograd.grad(out.sin().sum(), [*maps, *module.parameters()])


@torch.no_grad()
def _error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    errors = [(x.cpu() - y).abs().max() / y.abs().max().clamp(min=1e-3) for x, y in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


def _check(device: torch.device) -> bool:
    passed = True
    for name, (module, shapes) in _cases().items():
        for parameter in module.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        maps = [torch.randn(shape) for shape in shapes]
        with wf.use_backend("reference"):
            exact = _results(copy.deepcopy(module).double(), maps)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            forward, backward = map(_error, _results(module.to(device), maps), exact)
        is_right = forward <= TOLERANCE and backward <= TOLERANCE
        print(f"  {name:<11} forward {forward:.0e}, backward {backward:.0e}  {'ok' if is_right else 'WRONG'}")
        passed &= is_right
    return passed


def _milliseconds(work: Callable[[], object], device: torch.device) -> float:
    taken = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        taken.append(time.perf_counter() - start)
    return 1e3 * median(taken[1:])


def _time(device: torch.device) -> None:
    neck = wf.WeaveBiFPN([16] * 3, device=device)
    maps = [torch.randn(1, 60 >> level, 80 >> level, 16, device=device).permute(0, 3, 1, 2) for level in range(3)]
    step = _milliseconds(lambda: torch.stack([x.mean() for x in neck(maps)]).sum().backward(), device)
    neck.eval()
    inference = _milliseconds(torch.no_grad()(lambda: neck(maps)), device)
    print(f"  the neck at 640x480: inference {inference:.1f} ms, training step {step:.1f} ms")


def main() -> int:
    argparse.ArgumentParser("python -m weave_fusion", description=__doc__).parse_args()
    torch.manual_seed(0)
    print(f"weave-fusion {wf.__version__}, Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(f"{name} {each.version}" for name in PACKAGES for each in [*distributions(name=name)][:1]))
    passed = True
    for device in _devices():
        probe = torch.empty(0, device=device)
        about = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads" if probe.is_cpu else ""
        about = torch.cuda.get_device_name(device) if probe.is_cuda else about
        print(f"{device} ({about or device.type}): the {(backend := wf.backend_for(probe))!r} back end", flush=True)
        passed &= _check(device)
        _time(device)
        if cause := backends.unusable.get(backends.native(probe) or backend):
            print(f"  THE KERNELS CANNOT RUN, so these figures are the 'portable' back end's: {cause}")
            passed = False
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
