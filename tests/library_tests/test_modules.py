import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import NATIVE, assert_near, device_of, perturbed, pyramid
from weave_fusion import FUSIONS, NECKS, SS2D, WMF, FusionNode, WeaveBiFPN, WeaveFPN, WeavePANet, no_decay_parameters
from weave_fusion.modules.resize import downsample

WEAVEFACE_WITHOUT_NECK = 152_216


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("options", "authors"),
    [
        ({}, 344_176),
        ({"divisor": 1}, 509_296),
        ({"divisor": 4}, 291_568),
        ({"scans": 1}, 323_440),
        ({"scans": 4}, 385_648),
    ],
)
def test_parameters_are_the_authors_less_their_unused_projection(options, authors):
    assert size(WMF(64)) == 15_488
    assert size(WeaveBiFPN([16] * 3, **options)) + WEAVEFACE_WITHOUT_NECK == authors - 1_216


@pytest.mark.parametrize(
    ("neck", "fusion", "paper"),
    [
        (WeaveBiFPN, "sum", 217e3),
        (WeaveBiFPN, "sum_ss2d", 245e3),
        (WeaveBiFPN, "concat_ss2d", 510e3),
        (WeaveFPN, "weave", 187e3),
    ],
)
def test_ablations_have_the_papers_size(neck, fusion, paper):
    assert size(neck([16] * 3, fusion=fusion)) + WEAVEFACE_WITHOUT_NECK == pytest.approx(paper, rel=0.011)


def test_state_dict_keys_are_the_released_ones():
    def norm(name):
        return {f"{name}.{leaf}" for leaf in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")}

    ss2d = {"token_weight", "dt_weight", "dt_bias", "A_log", "skip", "in_proj.weight", "conv.weight", "conv.bias"}
    ss2d |= {"out_norm.weight", "out_norm.bias", "out_proj.weight"} | norm("in_bn") | norm("out_bn")
    wmf = {"scan.norm.weight", "scan.norm.bias", "mix.weight", "mix.bias"} | {f"scan.ss2d.{key}" for key in ss2d}
    node = {"input_weights"} | {f"fusion.{key}" for key in wmf}
    neck = {f"layers.0.{way}.0.{key}" for way in ("top_down", "bottom_up") for key in node}
    for projection in ("projections.0", "projections.1", "second_projection"):
        neck |= {f"{projection}.0.weight", f"{projection}.0.bias"} | norm(f"{projection}.1")
    assert WeaveBiFPN([4, 4], 8, 1).state_dict().keys() == neck


def test_initial_memories():
    paper, mamba = SS2D(64), SS2D(64, init="mamba")
    assert not paper.A_log.any()
    assert all(x.min() >= 0 and 0.09 < x.max() < 0.1 for x in (paper.dt_weight, paper.dt_bias))
    assert_near(mamba.A_log.exp(), torch.arange(1.0, 17).expand(2, 64, 16))
    dt = F.softplus(mamba.dt_bias)
    assert 0.001 <= dt.min() < 0.002
    assert 0.05 < dt.max() <= 0.1


def test_a_host_that_reinitialises_its_layers_leaves_the_step_bias():
    wmf = WMF(16, init="mamba")
    before = wmf.scan.ss2d.dt_bias.clone()
    for layer in wmf.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
    assert torch.equal(wmf.scan.ss2d.dt_bias, before)


def test_no_decay_names_survive_a_copy():
    names = no_decay_parameters(copy.deepcopy(FusionNode(8)))
    assert names == {"input_weights", *(f"fusion.scan.ss2d.{leaf}" for leaf in ("A_log", "dt_bias", "skip"))}


@pytest.mark.parametrize("neck", NECKS.values())
@pytest.mark.parametrize(
    "sizes",
    [
        [(13, 21), (7, 11), (4, 6)],
        [(13, 21), (6, 10), (3, 5)],
        [(3, 1), (2, 1), (1, 1), (1, 1)],
        [(8, 8), (8, 8)],
        [(16, 9), (2, 2)],
    ],
    ids=["halved up", "halved down", "down to one pixel", "equal", "far apart"],
)
def test_levels_of_any_size(neck, sizes):
    channels = [3 + level for level in range(len(sizes))]
    model = neck(channels, 8, 2)
    levels = model([torch.randn(2, count, *size) for count, size in zip(channels, sizes, strict=True)])
    assert [x.shape for x in levels] == [(2, 8, *size) for size in sizes]
    sum(x.square().sum() for x in levels).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_pooling_pads_with_zeros_at_the_right_and_bottom_first():
    assert downsample(-torch.ones(1, 1, 4, 5), 2, 3)[0, 0].tolist() == [[0, -1, 0], [0, 0, 0]]


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("training", [False, True])
def test_an_empty_batch(fusion, training):
    neck = WeaveBiFPN([4, 4], 8, 1, fusion=fusion).train(training)
    levels = neck(pyramid([4, 4], 5, 6, batch=0))
    assert [x.shape for x in levels] == [(0, 8, 5, 6), (0, 8, 3, 3)]
    sum(x.sum() for x in levels).backward()
    assert not any(parameter.grad.any() for parameter in neck.parameters())
    assert all(buffer.isfinite().all() for buffer in neck.buffers())


@pytest.mark.parametrize("backend", NATIVE)
def test_nan_in_one_image_never_reaches_another(backend):
    neck = perturbed(WeaveBiFPN([4, 4], 24, device=device_of(backend))).eval()
    features = pyramid([4, 4], 7, 9, batch=3, device=device_of(backend))
    clean = neck(features)
    features[0][1, 0, 3, 3] = torch.nan
    for before, after in zip(clean, neck(features), strict=True):
        assert after[1].isnan().all()
        assert torch.equal(after[::2], before[::2])


@pytest.mark.parametrize("backend", NATIVE)
def test_a_deep_half_precision_neck_with_endless_memory_stays_finite(backend):
    neck = WeaveBiFPN([4, 4], 8, 8, device=device_of(backend)).eval()
    for module in neck.modules():
        if isinstance(module, SS2D):
            nn.init.constant_(module.A_log, -20.0)
            nn.init.constant_(module.dt_bias, 30.0)
            nn.init.constant_(module.conv.bias, 5.0)
    features = pyramid([4, 4], 24, 24, batch=1, device=device_of(backend))
    exact = neck(features)
    for half, full in zip(neck.half()([x.half() for x in features]), exact, strict=True):
        assert_near(half, full, 2e-2)


def test_a_users_own_fusion_gets_every_node_and_the_options():
    class Difference(nn.Module):
        def __init__(self, channels, gain):
            super().__init__()
            self.gain = nn.Parameter(torch.full((channels, 1, 1), gain))

        def forward(self, x1, x2):
            return self.gain * (x1 - x2)

    neck = WeavePANet([4, 4, 4], 8, fusion=Difference, gain=2.0, dtype=torch.float64)
    assert [module.gain.dtype for module in neck.modules() if isinstance(module, Difference)] == [torch.float64] * 4
    own, other = torch.randn(2, 1, 8, 3, 3)
    assert_near(FusionNode(8, Difference, gain=2.0)(own, other), 2 * (F.silu(own / 2.0001) - F.silu(other / 2.0001)))


def test_sum_fusion_activates_after_the_sum():
    node, (own, other) = perturbed(FusionNode(8, "sum")).eval(), torch.randn(2, 1, 8, 3, 3)
    first, second = node.input_weights / (node.input_weights.sum() + 1e-4)
    fusion = node.fusion
    assert_near(node(own, other), fusion.bn(fusion.pointwise(fusion.depthwise(F.silu(first * own + second * other)))))


x = torch.ones(1, 8, 4, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: WMF(64, divisor=3), ValueError, "divisor 3 does not divide the 64 channels"),
        (lambda: WMF(64, divisor=0), ValueError, "divisor must be at least 1, not 0"),
        (lambda: WMF(64, scans=3), ValueError, "scans must be one of 1, 2, 4, not 3"),
        (lambda: WMF(64, init="s4"), ValueError, "'paper', 'mamba', not 's4'"),
        (lambda: WMF(64, d_state=257), ValueError, "at most 256, not 257"),
        (lambda: WMF(6)(x, x), ValueError, r"\[batch, 6, .*not \[1, 8, 4, 4\]"),
        (lambda: WMF(8)(x, x[:, :, 1:]), ValueError, r"\[1, 8, 4, 4\].*\[1, 8, 3, 4\]"),
        (lambda: WMF(8)(x, x.half()), ValueError, "float32.*float16"),
        (lambda: WMF(8)(x, x.to("meta")), ValueError, "cpu.*meta"),
        (lambda: FusionNode(8)(x, x.expand(2, -1, -1, -1)), ValueError, r"\[1, 8, 4, 4\].*\[2, 8, 4, 4\]"),
        (lambda: WeaveBiFPN([8]), ValueError, r"two or more levels, not \[8\]"),
        (lambda: WeaveBiFPN([8, 8], num_layers=0), ValueError, "num_layers must be at least 1, not 0"),
        (lambda: WeaveBiFPN([8, 8], fusion="add"), ValueError, "'weave'.*not 'add'"),
        (lambda: WeaveBiFPN([8, 8], fusion=WMF(64)), TypeError, "pass the class WMF"),
        (lambda: WeaveBiFPN([8, 8])([x, x, x]), ValueError, "expected 2 levels.*not 3"),
        (lambda: WeaveBiFPN([8, 4])([x, x]), ValueError, r"level 1 must have shape \[batch, 4,"),
        (lambda: WeaveBiFPN([8, 8])([x[:, :, :2, :2], x]), ValueError, r"finest first.*\[1, 8, 2, 2\], \[1, 8, 4, 4\]"),
        (lambda: WeaveBiFPN([8, 8])({"0": x, "1": x}), TypeError, "not dict"),
    ],
)
def test_errors_show_the_offending_values(call, error, message):
    with pytest.raises(error, match=message):
        call()
