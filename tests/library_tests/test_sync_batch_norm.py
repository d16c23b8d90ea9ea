"""Under SyncBatchNorm, fused nodes in several processes give what one node gives on all their images."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from helpers import assert_near, device_of, needs, perturbed
from weave_fusion import FusionNode, explain, use_backend, use_fast_path

SHARES = (slice(0, 1), slice(1, 3))


def step(node, maps, dout):
    maps = [x.clone().requires_grad_() for x in maps]
    out = node(*maps)
    return [out, *torch.autograd.grad(out, [*maps, *node.parameters()], dout)]


def train(rank, store, fused_ranks):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    device, own = device_of("triton"), SHARES[rank]
    node = perturbed(FusionNode(8, scans=1, d_state=2))
    *maps, dout = (torch.randn(3, 8, *size) + torch.arange(3).view(3, 1, 1, 1) for size in ((1, 2), (1, 1), (1, 2)))
    exact = copy.deepcopy(node).double()
    node = use_fast_path(nn.SyncBatchNorm.convert_sync_batchnorm(node).to(device), rank in fused_ranks)
    for _ in range(2 if device == "cuda" else 1):  # A plan's second run takes another path.
        expected = step(exact, [x.double() for x in maps], dout.double())
        with use_backend("triton"):
            actual = step(node, [x[own].to(device) for x in maps], dout[own].to(device))
        for ours, whole in zip(actual[:3], expected, strict=False):
            assert_near(ours, whole[own])
        for ours, whole in zip(actual[3:], expected[3:], strict=True):
            dist.all_reduce(total := ours.contiguous())
            assert_near(total, whole, floor=1.0)
        for ours, whole in zip(node.buffers(), exact.buffers(), strict=True):
            assert_near(ours, whole)
    dist.destroy_process_group()


def start(rank, store, fused_ranks):
    from interpreted_triton import interpret

    if not torch.cuda.is_available():
        interpret()
    torch.backends.cudnn.allow_tf32 = False
    train(rank, store, fused_ranks)


# PyTorch's own SyncBatchNorm refuses CPU tensors, so without a GPU a pass also shows that the node was fused.
@needs("triton")
@pytest.mark.parametrize("fused_ranks", [(0, 1), pytest.param((1,), marks=pytest.mark.gpu)], ids=["both", "one"])
def test_two_processes_with_unequal_batches(fused_ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    torch.multiprocessing.spawn(start, (tmp_path / "store", fused_ranks), 2)


@pytest.mark.parametrize("training", [False, True])
def test_in_one_process_it_is_a_plain_batch_norm(training):
    node = nn.SyncBatchNorm.convert_sync_batchnorm(FusionNode(8)).train(training)
    assert explain(node, *torch.randn(2, 1, 8, 2, 3)) == {"": "fused"}
