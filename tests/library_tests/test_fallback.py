"""A kernel that cannot be built or launched never stops a user who did not name it."""

import copy
import subprocess
import sys
import time

import pytest
import torch

from helpers import assert_near, perturbed
from weave_fusion import SS2D, WMF, DCNv3, FusionNode, KernelWarning, ResidualCBAM, backend_for, use_backend
from weave_fusion import __main__ as report
from weave_fusion.ops import backends, operators
from weave_kernels.cpu import launch

MODULES = {
    "scan": lambda: (SS2D(4), [(2, 4, 3, 4)]),
    "WMF": lambda: (WMF(8).eval(), [(2, 8, 3, 4)] * 2),
    "node, up": lambda: (FusionNode(8), [(2, 8, 3, 4), (2, 8, 2, 2)]),
    "node, down": lambda: (FusionNode(8), [(2, 8, 3, 4), (2, 8, 6, 7)]),
    "weave2": lambda: (FusionNode(8, "weave2"), [(2, 8, 3, 4), (2, 8, 6, 7)]),
    "DCNv3": lambda: (DCNv3(32, 16), [(2, 3, 4, 32)]),
    "CBAM": lambda: (ResidualCBAM(16).eval(), [(2, 16, 3, 4)]),
}


@pytest.fixture
def break_kernels(monkeypatch):
    monkeypatch.setattr(backends, "unusable", {})
    monkeypatch.setattr(backends, "_reported", set())

    def start(error=None):
        def fail(*_):
            raise error or RuntimeError("Failed to find C compiler")

        monkeypatch.setattr(launch.Kernel, "__call__", fail)

    return start


def step(module, maps, run, between=lambda: None):
    if isinstance(module, ResidualCBAM):  # Its kernels have no backward pass.
        with torch.no_grad():
            return [run(*maps)]
    out = run(*maps)
    between()
    return [out, *torch.autograd.grad(out.sin().sum(), [*maps, *module.parameters()]), *module.buffers()]


@pytest.mark.parametrize(
    ("name", "when"),
    [*((name, "forward") for name in MODULES), *((name, "backward") for name in MODULES if name != "CBAM"),
     ("node, up", "compiled")],
)  # fmt: skip
def test_one_warning_and_the_same_results(name, when, break_kernels):
    module, shapes = MODULES[name]()
    maps, twin = [torch.randn(shape, requires_grad=True) for shape in shapes], copy.deepcopy(perturbed(module))
    expected = [[x.clone() for x in step(twin, maps, twin)] for _ in range(2)]
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if when == "compiled" else module
    if when != "backward":
        break_kernels()
    with pytest.warns(KernelWarning, match=r"Failed to find C compiler.*pip install") as warned:
        actual = [[x.clone() for x in step(module, maps, run, break_kernels)] for _ in range(2)]
    assert [each.category for each in warned].count(KernelWarning) == 1
    assert backend_for(maps[0]) == "portable"
    for ours, exact in zip([*actual[0], *actual[1]], [*expected[0], *expected[1]], strict=True):
        assert_near(ours, exact)


def test_a_named_back_end_raises(break_kernels):
    break_kernels()
    with use_backend("cpu"), pytest.raises(RuntimeError, match="C compiler"):
        SS2D(4)(torch.ones(1, 4, 2, 2))
    assert backend_for(torch.ones(1)) == "cpu"


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_running_out_of_memory_is_no_fault_of_the_kernels(break_kernels, error):
    break_kernels(error())
    with pytest.raises(error):
        SS2D(4)(torch.ones(1, 4, 2, 2))
    assert backend_for(torch.ones(1)) == "cpu"


def test_cuda_without_triton_is_portable_even_beside_mamba_ssm(monkeypatch):
    monkeypatch.setattr(backends, "unusable", {"triton": "triton is not installed"})
    with torch._subclasses.FakeTensorMode():
        assert backend_for(torch.empty(1, device="cuda")) == "portable"


@pytest.mark.parametrize(
    ("numba", "cause"), [(None, "numba is not installed"), ("raise OSError('bad')", "OSError: bad")]
)
def test_numba_absent_or_broken(numba, cause, tmp_path):
    script = "import torch, weave_fusion as wf; [wf.WMF(8)(*torch.ones(2, 1, 8, 2, 2)).sum().backward() for _ in 'ab']"
    if numba:
        (tmp_path / "numba.py").write_text(numba)
    else:
        script = f"import sys; sys.modules['numba'] = None; {script}"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stderr.count(cause) == 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_first_call_says_so_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(operators, "PATIENCE", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr("weave_fusion.ops.scan._scan._loaded", {})
    monkeypatch.setattr("weave_kernels.cpu.scan.scan_forward", lambda *_: time.sleep(0.3))
    for _ in range(2):
        SS2D(4)(torch.ones(1, 4, 2, 2))
    assert capsys.readouterr().err.count("compiling") == is_terminal


def test_the_report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["weave_fusion"])
    assert report.main() == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in (f"torch {torch.__version__.split('+')[0]}", "'cpu' back end", " ms"))
    assert printed.count("  ok") >= 5
    monkeypatch.setattr(report, "_time", lambda _: None)
    monkeypatch.setattr("weave_kernels.cpu.levels.resize_back", lambda *given: given[-1].zero_())
    assert report.main() == 1
    assert capsys.readouterr().out.count("WRONG") == 3
