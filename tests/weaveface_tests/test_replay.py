"""The replay of CUDA graphs."""

import pytest
import torch

from helpers import assert_near, perturbed
from weave_fusion import DCNv3
from weaveface import replay


def test_a_size_is_captured_at_its_third_call_and_the_count_is_bounded():
    replayer = replay.Replayer(torch.nn.Identity())
    assert [replayer._is_due("size") for _ in range(3)] == [False, False, True]
    assert not any(replayer._is_due(size) for size in range(3 * replay.MOST_SIZES))
    assert len(replayer._calls) <= replay.MOST_SIZES


def test_weights_that_move_retire_their_graphs():
    layer = torch.nn.Linear(4, 4)
    replayer, other = replay.Replayer(layer), torch.nn.Linear(4, 4).state_dict()
    first = replayer._addresses()
    layer.load_state_dict(other)
    assert replayer._addresses() == first
    layer.load_state_dict(other, assign=True)
    second = replayer._addresses()
    layer.half()
    assert len({first, second, replayer._addresses()}) == 3


@pytest.mark.gpu
@torch.no_grad()
def test_replays_follow_the_input_and_the_weights_in_few_graphs():
    layer = perturbed(DCNv3(16, 16)).cuda()
    layer.register_forward_hook(lambda *call: (call[2],))
    replayer = replay.Replayer(layer)
    for width in range(1, 3 * replay.MOST_GRAPHS):
        for _ in range(4):
            x = torch.randn(1, 4, width, 16, device="cuda")
            layer.offset.bias.normal_()
            assert_near(replayer(x)[0], layer(x)[0])
        assert 1 <= len(replayer._graphs) <= replay.MOST_GRAPHS
