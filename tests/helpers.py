"""What the library's tests share."""

import os
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from weave_kernels.cpu.simd import LANES


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"needs {package}")


# Without a GPU, Triton's kernels run in its interpreter.
KERNELS = ["cpu", pytest.param("triton", marks=needs("triton"))]
BACKENDS = [
    *KERNELS,
    "portable",
    "reference",
    pytest.param("mamba_ssm", marks=[pytest.mark.gpu, needs("selective_scan_cuda")]),
]
NATIVE = ["cpu", pytest.param("triton", marks=pytest.mark.gpu)]
ALL_TESTS = bool(os.environ.get("ALL_TESTS"))
HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # torch 2.16 keeps only the ONNX exporter that traces.
on_wide_vectors = pytest.mark.skipif(LANES == 8, reason="on this processor every test has 8 lanes")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def device_of(backend):
    return "cuda" if backend in ("triton", "mamba_ssm") and torch.cuda.is_available() else "cpu"


def is_interpreted(backend):
    return backend == "triton" and not torch.cuda.is_available()


def skip_if_slow_in_the_interpreter(backend):
    if is_interpreted(backend) and not ALL_TESTS:
        pytest.skip("slow in Triton's interpreter: set ALL_TESTS=1")


def assert_near(actual, expected, tolerance=1e-4, name="", floor=0.0):
    """The largest error, relative to the largest expected value or to `floor`, is within the tolerance."""
    assert actual.shape == expected.shape, name
    if expected.numel():
        actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
        error, scale = (actual - expected).abs().max().item(), max(expected.abs().max().item(), floor)
        assert error <= tolerance * scale, f"{name}: off by {error:.2e} at a scale of {scale:.2e}"


@torch.no_grad()
def perturbed(module):
    """Moves every weight and statistic off its initial value, where many mistakes would not show."""
    for parameter in module.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.5, 1.5)
    return module


class Recorder(TorchDispatchMode):
    """Notes the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "weave_fusion":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})

    @property
    def names(self):
        return [operator.name() for operator, _ in self.calls]


def pyramid(channels, height, width, batch=2, **options):
    return [
        torch.randn(batch, count, -(-height // 2**level), -(-width // 2**level), **options)
        for level, count in enumerate(channels)
    ]
