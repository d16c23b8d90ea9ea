"""The CPU launcher: what it refuses, its guard zones, and its cache on disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import weave_kernels
from weave_kernels.cpu.arguments import packed
from weave_kernels.cpu.guards import StrayWriteError
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.matrices import Matrix, below, lay_out
from weave_kernels.cpu.runtime import zeros
from weave_kernels.cpu.tiles import Strided


@kernel
def move(share: Share, x: Matrix, source: int, target: int, scratch: int, through: int) -> None:
    spare = zeros(share.arena, scratch)
    spare[through] = x.data[source]
    x.data[target] = spare[through]


def test_offsets_count_floats_on_the_host_as_in_a_kernel():
    block = torch.arange(12.0)
    move(1, below(lay_out({"first": (1, 4), "second": (4, 2)}, block)["second"], 1), 0, 1, 1, 0)
    assert block[5:9].tolist() == [5, 6, 6, 8]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (Matrix(torch.ones(4).double(), 4), "float64 on cpu"),
        (Matrix(torch.ones(4, device="meta"), 4), "float32 on meta"),
        (Matrix(4096, 4), "not to int"),
        (Matrix(torch.zeros(8).bfloat16(), 4), "not to torch.bfloat16"),
        (packed(Strided(torch.ones(4), 1, 1, 1, 1)), "a Strided is not"),
    ],
)
def test_wrong_arguments_are_refused(x, message):
    with pytest.raises(TypeError, match=message):
        move(1, x, 0, 0, 1, 0)


def test_a_block_that_is_too_small_is_refused():
    with pytest.raises(ValueError, match="13 floats, but there is room for 12"):
        lay_out({"x": (13, 1)}, torch.ones(12))


def test_a_failed_allocation_is_an_error_and_leaves_the_kernel_usable():
    x = torch.tensor([1.0, 0.0])
    with pytest.raises(MemoryError, match="move"):
        move(2, Matrix(x, 2), 0, 1, 2**58, 0)
    assert torch.tensor(1e-38) * 0.01 > 0  # The thread has its floating-point mode back.
    move(1, Matrix(x, 2), 0, 1, 1, 0)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("index", [-1, 4])
def test_each_buffer_has_guard_zones(index):
    block = torch.ones(12)
    middle = lay_out(dict.fromkeys("abc", (1, 4)), block)["b"]
    for x in (middle, Matrix(block[4:8], 4)):
        with pytest.raises(StrayWriteError, match="a buffer of 4 elements"):
            move(1, x, 0, index, 4, 0)
    with pytest.raises(StrayWriteError, match="scratch"):
        move(1, middle, 0, 0, 4, index)
    move(1, middle, index, 0, 4, 0)
    assert block.isnan().nonzero().tolist() == [[4]]


PROBE = """
from weave_kernels.constants import LN_2
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.simd import Pointer

@kernel
def probe(share: Share, out: Pointer) -> None:
    out[0] = LN_2
"""
CALL = """
import pathlib, torch
from weave_kernels.probe import probe
{before}
probe(1, out := torch.zeros(1))
print(f"{{out.item():.1f}}", "cached" if probe.compiled.cache_hits else "compiled")
"""
EDIT = "pathlib.Path('weave_kernels/constants.py').write_text('LN_2 = 5.0')"


@pytest.mark.slow
def test_the_cache_on_disk(tmp_path):
    def call(before="", cache=tmp_path / "cache", **environment):
        command = [sys.executable, "-c", CALL.format(before=before)]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": ""} | environment
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    package = tmp_path / "weave_kernels"
    shutil.copytree(Path(weave_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "probe.py").write_text(PROBE)
    assert [call(), call()] == ["0.7 compiled", "0.7 cached"]  # Without .pyc files, then with them.
    for suffix in ("nbc", "nbi"):
        (path,) = (tmp_path / "cache").rglob(f"*.{suffix}")
        path.write_bytes(path.read_bytes()[:40])
        assert call() == "0.7 compiled"
    assert call() == "0.7 cached"
    nowhere = {"cache": package / "probe.py" / "cache", "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert call(**nowhere) == "0.7 compiled"
    assert [call(EDIT), call()] == ["0.7 compiled", "5.0 compiled"]  # An update between the import and the call.
