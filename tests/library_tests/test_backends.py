"""Choosing a back end, and the CPU kernels among threads and processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from torch.utils.data import DataLoader

from helpers import assert_near, on_wide_vectors, perturbed, pyramid
from weave_fusion import SS2D, WeaveBiFPN, backend_for, use_backend


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_requests_nest_and_stay_in_their_thread():
    x = torch.ones(1)
    with use_backend("reference"):
        with use_backend("auto"):
            assert backend_for(x) == "cpu"
        assert backend_for(x) == "reference"
        assert ThreadPoolExecutor().submit(backend_for, x).result() == "cpu"
    assert [backend_for(y) for y in (x, x.half(), x.double(), x.to("meta"))] == ["cpu", "cpu", "portable", "portable"]


def test_impossible_requests_name_the_cause():
    with pytest.raises(ValueError, match="not 'cuda'"), use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match=r"not torch\.float64 on cpu"), use_backend("cpu"):
        SS2D(4).double()(torch.ones(1, 4, 2, 2).double())


@pytest.mark.skipif(find_spec("selective_scan_cuda") is not None, reason="mamba-ssm is installed")
def test_a_missing_backend_says_what_to_install():
    with pytest.raises(ImportError, match="MAMBA_KEEP_CUDA_BUILD=TRUE"), use_backend("mamba_ssm"):
        pass


def train_step(neck, maps):
    levels = neck(maps)
    gradients = torch.autograd.grad(sum(x.sin().sum() for x in levels), list(neck.parameters()))
    return torch.cat([x.detach().flatten() for x in (*levels, *gradients)])


@pytest.mark.parametrize("fusion", ["weave", "sum_ss2d"])
def test_any_number_of_threads(threads, fusion):
    neck, maps = perturbed(WeaveBiFPN([4, 4], 80, 1, fusion=fusion)), pyramid([4, 4], 9, 14, batch=1)
    with use_backend("reference"):
        expected = train_step(neck, maps)
    for count in (1, 2, 7):
        threads(count)
        assert_near(train_step(neck, maps), expected)


def test_beside_python_threads(threads):
    threads(2)
    neck, inputs = WeaveBiFPN([4, 4], 16, 1).eval(), [pyramid([4, 4], 9, 14) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for maps, found in zip(inputs, list(pool.map(lambda maps: train_step(neck, maps), inputs)), strict=True):
            assert_near(found, train_step(neck, maps))


def test_in_forked_dataloader_workers(threads):
    threads(2)
    neck, inputs = WeaveBiFPN([4, 4], 16, 1).eval().requires_grad_(False), [pyramid([4, 4], 9, 14) for _ in range(4)]
    expected = [neck(maps)[0] for maps in inputs]
    loader = DataLoader(inputs, None, num_workers=2, collate_fn=neck, multiprocessing_context="fork", timeout=60)
    for levels, exact in zip(loader, expected, strict=True):
        assert_near(levels[0], exact)


def test_the_callers_denormals_are_left_alone():
    SS2D(4)(torch.ones(1, 4, 2, 2))
    assert torch.tensor(1e-38) * 0.01 > 0


@on_wide_vectors
@pytest.mark.slow
def test_processors_with_narrower_vectors():
    script = """
import torch, weave_fusion as wf
from weave_kernels.cpu import guards, simd
guards.ENABLED = True
node, maps = wf.FusionNode(44, d_state=5), (torch.randn(2, 44, 3, 30), torch.randn(2, 44, 6, 59))
def step():
    out = node(*maps)
    return torch.cat([x.flatten() for x in (out, *torch.autograd.grad(out.sin().sum(), node.parameters()))])
with wf.use_backend("cpu"):
    fast = step()
with wf.use_backend("reference"):
    plain = step()
print(simd.LANES, bool((fast - plain).abs().max() < 1e-4 * plain.abs().max()))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "8 True\n"
