"""DCNv3 and CBAM as whole CPU kernels, against the same modules layer by layer in float64."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from helpers import Recorder, assert_near, on_wide_vectors, perturbed
from weave_fusion import ResidualCBAM, use_backend
from weave_fusion.modules.deformable import DCNv3
from weave_fusion.modules.projection import Projection
from weaveface import WeaveFace

pytestmark = pytest.mark.usefixtures("poisoned_memory")
SHAPES = [(2, 5, 7), (1, 1, 1), (3, 40, 1), (1, 3, 101)]


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def results(layer, x, dout):
    layer, x = copy.deepcopy(layer).to(dout.dtype), x.to(dout.dtype).detach().requires_grad_()
    out, inputs = layer(x), {"x": x, **dict(layer.named_parameters())}
    return {"out": out} | dict(zip(inputs, torch.autograd.grad(out, list(inputs.values()), dout), strict=True))


def compare(layer, x, tolerance=1e-4):
    dout = torch.randn_like(layer(x))
    actual = results(layer, x, dout)
    for name, exact in results(layer, x, dout.double()).items():
        assert_near(actual[name], exact, tolerance, name)


def calls(layer, x):
    with torch.no_grad(), Recorder() as recorder:
        layer(x)
    return recorder


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("channels", "out_channels"), [(16, 16), (64, 32), (48, 48)])
def test_deformable_output_and_gradients(shape, channels, out_channels):
    compare(perturbed(DCNv3(channels, out_channels)), torch.randn(*shape, channels))


@pytest.mark.parametrize("reach", [3.0, 1e12])
def test_points_beyond_the_edge(reach):
    layer = perturbed(DCNv3(32, 16))
    nn.init.normal_(layer.offset.bias[::2], std=reach)
    nn.init.normal_(layer.offset.bias[1::2], std=3.0)
    compare(layer, torch.randn(2, 5, 7, 32))


def test_whole_pixel_offsets_take_the_slope_to_the_right():
    """Where every DCNv3 starts. The sizes are powers of two, so that the definition's grid does not round."""
    compare(DCNv3(16, 16), torch.randn(1, 4, 8, 16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_results(dtype):
    layer, x = perturbed(DCNv3(16, 16)).to(dtype), torch.randn(2, 5, 7, 16, dtype=dtype)
    assert layer(x).dtype == dtype
    compare(layer, x, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_offset_shows(bad):
    layer = perturbed(DCNv3(16, 16))
    nn.init.constant_(layer.offset.bias[4:5], bad)
    assert layer(torch.randn(1, 3, 3, 16)).isnan().all()


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("channels", [16, 80])
@torch.no_grad()
def test_attention(shape, channels):
    layer, x = perturbed(ResidualCBAM(channels)).eval(), torch.randn(*shape, channels).permute(0, 3, 1, 2)
    assert calls(layer, x).names == ["weave_fusion::attend"]
    for given in (x, x.contiguous(), -x.abs()):
        assert_near(layer(given), copy.deepcopy(layer).double()(given.double()), 1e-5)


LAYERS = {"deform": lambda: DCNv3(16, 16), "attend": lambda: ResidualCBAM(16)}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_nan_shows_in_its_own_image_only(name):
    layer, x = perturbed(LAYERS[name]()).eval(), torch.randn(2, 16, 5, 16)
    clean = layer(x)
    x[0, 3, 2, 7] = torch.nan
    dirty = layer(x)
    assert dirty[0, 3, 2].isnan().all()
    assert torch.equal(dirty[1], clean[1])


@pytest.mark.parametrize("name", LAYERS)
def test_opcheck(name):
    ((operator, arguments),) = calls(perturbed(LAYERS[name]()).eval(), torch.randn(2, 16, 3, 16)).calls
    arguments = [x.detach().requires_grad_(name == "deform") if torch.is_tensor(x) else x for x in arguments]
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


CHANGES = [
    ("deform", lambda layer: layer.mask.weight.data.mul_(3)),
    ("deform", lambda layer: layer.offset.register_forward_hook(lambda *call: 2 * call[2])),
    ("deform", lambda layer: prune.l1_unstructured(layer.input_proj, "weight", 0.5)),
    ("deform", lambda layer: setattr(layer.query_conv, "padding_mode", "replicate")),
    ("deform", lambda layer: setattr(layer.query_norm, "eps", 0.5)),
    ("deform", lambda layer: setattr(layer, "narrow", nn.Tanh())),
    ("attend", lambda layer: layer.spatial_gate.norm.running_mean.add_(1)),
    ("attend", lambda layer: layer.train()),
    ("attend", lambda layer: layer.channel_gate.__setitem__(1, nn.Tanh())),
    ("attend", lambda layer: layer.spatial_gate.append(nn.Tanh())),
    ("attend", lambda layer: layer.channel_gate.register_forward_hook(lambda *call: 2 * call[2])),
]


@pytest.mark.parametrize(("name", "change"), CHANGES)
@torch.no_grad()
def test_every_change_of_the_module_shows_at_once(name, change):
    layer, x = perturbed(LAYERS[name]()).eval(), torch.randn(2, 16, 5, 16)
    before = layer(x)
    change(layer)
    after = layer(x)
    assert not torch.allclose(after, before, atol=1e-4)
    with use_backend("reference"):
        assert_near(after, layer(x))


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_maps_that_do_not_fit_never_reach_the_kernels(name):
    layer = LAYERS[name]().eval()
    ((operator, (backend, _, *others)),) = calls(layer, torch.randn(1, 16, 2, 16)).calls
    with pytest.raises(RuntimeError, match=r"32"):  # The layers' own error.
        layer(torch.randn(1, 32, 2, 32))
    with pytest.raises(ValueError, match=r"must have shape .*32"):
        operator(backend, torch.randn(1, 32, 2, 32), *others)


def test_other_widths_run_layer_by_layer():
    assert not calls(ResidualCBAM(24).eval(), torch.randn(1, 24, 2, 2)).names
    assert not calls(DCNv3(16, 8), torch.randn(1, 2, 2, 16)).names


def test_the_default_network_is_fused():
    names = calls(WeaveFace().eval(), torch.randn(1, 3, 40, 50)).names
    assert names == [
        f"weave_fusion::{name}" for name in ["attend"] * 3 + ["node"] * 12 + ["attend"] * 3 + ["deform"] * 15
    ]


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_compiles_whole_and_once_for_all_sizes(name):
    layer = perturbed(LAYERS[name]()).eval()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(2, 16, 5, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(3, 16, 9, 16)
        assert torch.equal(compiled(x), layer(x))


@on_wide_vectors
@pytest.mark.slow
def test_eight_lanes_give_the_same(tmp_path):
    """As on a processor without AVX-512."""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = "test_attention or test_deformable_output or test_points_beyond"
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen], env=environment, check=True)


def test_a_projection_folds_its_norm_unless_its_layers_matter():
    def with_gradients(module, x):
        out = module(x.requires_grad_())
        return [out, *torch.autograd.grad(out.sin().sum(), [x, *module.parameters()])]

    projection, x = perturbed(Projection.between(5, 7)).eval(), torch.randn(2, 5, 3, 4)
    exact = with_gradients(nn.Sequential(*copy.deepcopy(projection)).double(), x.double())
    with torch.profiler.profile() as trace:
        folded = with_gradients(projection, x)
    assert "aten::batch_norm" not in {event.name for event in trace.events()}
    for ours, expected in zip(folded, exact, strict=True):
        assert_near(ours, expected)
    with projection[1].register_forward_hook(lambda *call: -call[2]):
        assert_near(projection(x), -exact[0])
    assert_near(copy.deepcopy(projection).append(nn.ReLU())(x), exact[0].relu())
    assert_near(projection.train()(x).mean((0, 2, 3)), projection[1].bias)
