"""WMF2: its scan's forms against a loop written out here, and the fused node against its layers in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import KERNELS, NATIVE, Recorder, assert_near, device_of, is_interpreted, perturbed, pyramid
from library_tests.test_fused_node import compare, operators, results
from weave_fusion import NECKS, WMF2, FusionNode, explain, no_decay_parameters, use_backend, weave
from weave_fusion.ops.two_way import two_way_scan

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def token_by_token(u, dt, B, C):
    dt, y = dt.repeat_interleave(u.shape[2] // dt.shape[2], 2)[..., None], list(u.unbind(1))
    for order in (range(u.shape[1]), reversed(range(u.shape[1]))):
        state = 0
        for t in order:
            state = (-dt[:, t]).exp() * state + dt[:, t] * u[:, t, :, None] * B[:, t, None]
            y[t] = y[t] + (state * C[:, t, None]).sum(2)
    return torch.stack(y, 1)


@pytest.mark.parametrize("backend", ["cpu", "portable", "reference"])
@pytest.mark.parametrize("tokens", [1, 32, 45, 700])
def test_the_scan_with_short_and_long_memories(backend, tokens, monkeypatch):
    monkeypatch.setattr("weave_fusion.ops.two_way._RUN", 3)  # Then 700 tokens are folded into runs of chunks.

    def with_gradients(scan, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (u, dt, B, C)]
        return [y := scan(*inputs), *torch.autograd.grad(y, inputs, dy.to(dtype))]

    (u, dy), (B, C) = torch.randn(2, 2, tokens, 6), torch.randn(2, 2, tokens, 5)
    dt = torch.rand(2, tokens, 3) * torch.tensor([3, 0.05, 1e-3])
    dt[1, ::7, 1] = 1e4
    with use_backend(backend):
        actual = with_gradients(two_way_scan, torch.float32)
    for ours, exact in zip(actual, with_gradients(token_by_token, torch.float64), strict=True):
        for image in range(2):
            assert_near(ours[image], exact[image])


def test_the_layers_scan_the_woven_maps_at_half_their_size():
    wmf, (x1, x2) = perturbed(WMF2(6, 2, 3)).double(), torch.randn(2, 2, 6, 4, 6).double()
    tokens = weave(F.avg_pool2d(x1, 2), F.avg_pool2d(x2, 2)).flatten(2).mT
    u, gate, B, C, steps = F.linear(tokens, wmf.in_proj.weight, wmf.in_bias).split([4, 4, 3, 3, 2], 2)
    y = wmf.norm(token_by_token(F.silu(u), F.softplus(steps), F.silu(B), F.silu(C))) * F.silu(gate)
    context = wmf.out_proj(torch.cat((y[:, 0::2], y[:, 1::2]), 2)).mT.reshape(2, 6, 2, 3)
    x = x1 + x2 + context.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert_near(wmf(x1, x2), x + wmf.bn(wmf.pointwise(wmf.depthwise(F.silu(x)))), 1e-12)


def test_a_new_module_has_the_memories_asked_for():
    wmf = WMF2(8, memory=[0.01, 3, 1e5])
    assert_near(F.softplus(wmf.in_bias[-3:]) * torch.tensor(wmf.memory), torch.ones(3))
    assert no_decay_parameters(wmf) == {"in_bias"}


@pytest.mark.parametrize("options", [{"memory": ()}, {"memory": 5}, {"memory": (2, 0)}, {"d_state": 257}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        WMF2(8, **options)


@pytest.mark.parametrize("backend", KERNELS)
def test_any_width_size_and_mode(backend):
    few = is_interpreted(backend)

    @settings(max_examples=6 if few else 80)
    @given(st.data())
    def check(data):
        def pick(*choices):
            return data.draw(st.sampled_from(choices))

        torch.manual_seed(0)
        channels = pick(12, 16, *([] if few else [64, 88, 160]))
        height, width = pick((2, 3), (4, 1), (3, 5), *([] if few else [(7, 9), (16, 12), (3, 99)]))
        halved = (-(-height // 2), -(-width // 2))
        source = pick(None, halved, (2 * height, 2 * width - 1), (2 * height + 1, 2 * width), (height, width), (1, 1))
        options = pick({}, {"memory": [20]}, {"head_width": 32, "d_state": 48, "memory": [0.2, 5, 3000]})
        module = FusionNode(channels, "weave2", **options) if source else WMF2(channels, **options)
        maps = [torch.randn(2, channels, *size) for size in ((height, width), source or (height, width))]
        compare(backend, perturbed(module).train(pick(True, False)), maps)

    check()


@pytest.mark.parametrize("backend", KERNELS)
def test_a_memory_that_spans_many_tiles(backend):
    size = (10, 21) if is_interpreted(backend) else (40, 61)
    compare(backend, perturbed(WMF2(16, memory=(0.1, 2000))), torch.randn(2, 1, 16, *size))


def test_more_heads_than_a_vector_holds():
    compare("cpu", perturbed(WMF2(8, memory=range(1, 19))), torch.randn(2, 1, 8, 3, 5))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(backend, dtype):
    compare(backend, perturbed(FusionNode(8, "weave2")), pyramid([8, 8], 4, 5), torch.finfo(dtype).eps * 2, dtype)


@pytest.mark.parametrize("backend", KERNELS)
def test_nan_shows_in_its_own_image_only(backend):
    wmf = perturbed(WMF2(8, device=device_of(backend))).eval()
    maps = torch.randn(2, 2, 8, 3, 4, device=device_of(backend))
    with use_backend(backend), torch.no_grad():
        clean = wmf(*maps)
        maps[1, 0, 3, 0, 1] = torch.nan
        dirty = wmf(*maps)
    assert dirty[0].isnan().all()
    assert torch.equal(dirty[1], clean[1])


@pytest.mark.parametrize("backend", NATIVE)
def test_every_run_gives_the_same_bits(backend):
    node, maps = perturbed(FusionNode(64, "weave2", device=device_of(backend))), pyramid([64, 64], 30, 41)
    first, second = (results(copy.deepcopy(node), maps, maps[0].sin()) for _ in range(2))
    assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.parametrize("training", [False, True])
def test_opcheck(training):
    with Recorder() as recorder:
        # No padding, which is never read and so never written.
        FusionNode(32, "weave2", memory=range(1, 17)).train(training)(*pyramid([32, 32], 3, 4))
    ((operator, arguments),) = recorder.calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("neck", "nodes"), [("bifpn", 4), ("fpn", 2), ("panet", 4)])
def test_every_neck_is_fused(neck, nodes):
    names = operators(NECKS[neck]([4, 4, 4], 8, 1, fusion="weave2"), pyramid([4, 4, 4], 5, 6))
    assert names == ["weave_fusion::weave2"] * nodes


def test_sizes_without_kernels_and_empty_batches_take_the_layers():
    assert "multiples of 16" in explain(WMF2(8, head_width=4), *torch.ones(2, 1, 8, 2, 3))[""]
    for backend in ("auto", "portable"):
        with use_backend(backend):
            assert WMF2(8).eval()(*torch.ones(2, 0, 8, 2, 3)).shape == (0, 8, 2, 3)
