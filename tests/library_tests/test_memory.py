"""The memory that training steps hand on to each other."""

import weakref
from collections import deque

import pytest
import torch

from helpers import perturbed
from weave_fusion import WMF, release_memory
from weave_kernels.cpu import memory

FLOATS = 1 << 20


@pytest.fixture(autouse=True)
def spare(monkeypatch):
    monkeypatch.setattr(memory, "_spare", blocks := deque())
    return blocks


def test_a_block_comes_back_only_when_no_view_of_it_is_left(spare):
    view = memory.recycled(FLOATS)[:4].detach()
    address = view.data_ptr()
    assert not spare
    other = memory.recycled(FLOATS)
    del view
    assert memory.recycled(FLOATS - 16).data_ptr() == address != other.data_ptr()


def test_a_block_serves_neither_a_larger_nor_a_far_smaller_tensor(spare):
    address = memory.recycled(FLOATS).data_ptr()
    for count in (FLOATS + 1, FLOATS // 2):
        x = memory.recycled(count)
        assert x.shape == (count,)
        assert x.data_ptr() != address


def test_the_waiting_memory_is_bounded(spare, monkeypatch):
    monkeypatch.setattr(memory, "MOST_RECYCLED", 3 * 4 * FLOATS)
    [memory.recycled(FLOATS) for _ in range(5)]
    assert len(spare) == 3


def test_a_retained_graph_outlives_later_steps(spare):
    wmf, maps = perturbed(WMF(32)), torch.randn(2, 1, 32, 40, 40, requires_grad=True)
    loss = wmf(*maps).square().sum()
    (first,) = torch.autograd.grad(loss, maps, retain_graph=True)
    for _ in range(2):
        wmf(*torch.randn_like(maps)).sum().backward()
    assert len(spare) == 1
    assert torch.equal(torch.autograd.grad(loss, maps)[0], first)


def test_users_can_have_it_all_back(spare):
    WMF(32)(*torch.randn(2, 1, 32, 40, 40)).sum().backward()
    held = [weakref.ref(block) for block in (*spare, memory.workspace(1))]
    release_memory()
    assert [block() for block in held] == [None, None]
