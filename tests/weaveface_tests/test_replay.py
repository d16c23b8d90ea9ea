"""The replay of CUDA graphs."""

import pytest
import torch

from helpers import assert_near, perturbed
from weave_fusion import DCNv3
from weaveface import Detector, replay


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


class Product(torch.nn.Linear):
    def __init__(self, before=lambda x: None):
        super().__init__(256, 256, device="cuda")
        self.before = before

    def forward(self, x):
        self.before(x)
        return (super().forward(x),)


def replayed(replayer, x):
    return [replayer(x) for _ in range(replay.CALLS_BEFORE_CAPTURE + 2)][-1]


@pytest.fixture
def backends():
    both = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [backend.allow_tf32 for backend in both]
    yield both
    for backend, allowed in zip(both, before, strict=True):
        backend.allow_tf32 = allowed


def test_each_kind_of_arithmetic_has_its_own_key(backends, monkeypatch):
    keys = [replay._arithmetic()]
    for backend in backends:
        backend.allow_tf32 = not backend.allow_tf32
        keys.append(replay._arithmetic())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: True)
    for dtype in (torch.float16, torch.bfloat16):
        monkeypatch.setattr(torch, "get_autocast_dtype", lambda device, dtype=dtype: dtype)
        keys.append(replay._arithmetic())
    assert len(set(keys)) == 5


@pytest.mark.gpu
@torch.no_grad()
def test_replays_follow_autocast_and_tf32(backends):
    layer, x = Product(), torch.randn(256, 256, device="cuda")
    replayer = replay.Replayer(layer)
    for tf32, dtype in 2 * [(True, None), (False, None), (False, torch.float16), (False, torch.bfloat16)]:
        backends[0].allow_tf32 = tf32
        layer.weight.normal_()  # A graph that read autocast's cached copy would miss this.
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            torch.testing.assert_close(replayed(replayer, x), layer(x), atol=1e-4, rtol=1e-5)
    assert len(replayer._graphs) == 4


@pytest.mark.gpu
@torch.no_grad()
def test_graphs_share_their_memory():
    scratch = 2**28
    replayer = replay.Replayer(Product(lambda x: x.new_zeros(scratch // 4)))
    for rows in range(1, 7):
        replayed(replayer, torch.randn(rows, 256, device="cuda"))
    ours = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == replayer._pool.handle]
    assert len(replayer._graphs) == 6
    assert scratch <= sum(each["total_size"] for each in ours) < 2 * scratch


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_detector_is_captured_and_leaves_others_free_to_capture(dtype):
    detector = Detector(device="cuda")
    with torch.inference_mode(), torch.autocast("cuda", dtype, enabled=dtype is not None):
        for width in (160, 200, 160):
            rgb = torch.randint(256, (1, 120, width, 3), dtype=torch.uint8, device="cuda")
            for actual, expected in zip(replayed(detector._run, rgb), detector.candidates(rgb), strict=True):
                assert_near(actual, expected)
    assert len(detector._run._graphs) == 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        noise = torch.rand(9, device="cuda")
    graph.replay()
    assert len(noise.unique()) == 9


def run_out_of_memory(x):
    if torch.cuda.is_current_stream_capturing():
        x.new_empty(2**40)


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", [run_out_of_memory, lambda x: x.sum().item()], ids=["memory", "wait"])
@torch.no_grad()
def test_a_failed_capture_runs_eagerly_and_leaves_cuda_usable(obstacle):
    layer, x, stream = Product(obstacle), torch.randn(4, 256, device="cuda"), torch.cuda.current_stream()
    with pytest.warns(UserWarning, match="without CUDA graphs") as caught:
        torch.testing.assert_close(replayed(replay.Replayer(layer), x), layer(x))
    assert sum("without CUDA graphs" in str(each.message) for each in caught) == 1
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    assert torch.randn(2**26, device="cuda").std().item() == pytest.approx(1, abs=0.01)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved + 2**26
    layer.before = lambda x: None
    other = replay.Replayer(layer)
    torch.testing.assert_close(replayed(other, x), layer(x))
    assert len(other._graphs) == 1
