"""Whatever a user does to a module, its fast path gives what its layers give."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hvp

from helpers import assert_near, perturbed, pyramid
from weave_fusion import (
    SS2D,
    WMF,
    WMF2,
    DCNv3,
    FusionNode,
    ResidualCBAM,
    WeaveBiFPN,
    explain,
    selective_scan,
    use_backend,
    use_fast_path,
)
from weave_fusion.ops import reference


class Scan(nn.Module):
    def forward(self, u):
        return selective_scan(u, u.cos(), -torch.ones(2, 2), u.sin(), u, delta_softplus=True)


MODULES = {
    "WMF": lambda: (WMF(8, d_state=2), [(2, 8, 3, 4)] * 2),
    "node": lambda: (FusionNode(8, d_state=2), [(2, 8, 3, 4), (2, 8, 6, 7)]),
    "WMF2": lambda: (WMF2(8), [(2, 8, 3, 4)] * 2),
    "scan": lambda: (Scan(), [(2, 2, 20)]),
    "DCNv3": lambda: (DCNv3(32, 16), [(2, 3, 4, 32)]),
    "CBAM": lambda: (ResidualCBAM(16), [(2, 16, 3, 4)]),
}
FUSED = [name for name in MODULES if name != "scan"]


def build(name):
    module, shapes = MODULES[name]()
    return perturbed(module).eval(), [torch.randn(shape) for shape in shapes]


def plain(module, monkeypatch):
    """A copy that uses no operator of ours. From here on, nor does any other scan."""
    for user in ("modules.ss2d", "ops.selective_scan", "ops.two_way"):
        monkeypatch.setattr(f"weave_fusion.{user}.scan", reference.scan)
    return use_fast_path(copy.deepcopy(module), False)


def forward_mode(f, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def forward_mode_through_a_backward_pass(f, x):
    out = f(x := x.detach().requires_grad_())
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(*torch.autograd.grad(out, x, forward_ad.make_dual(out, out.cos()))).tangent


DERIVATIVES = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "forward mode": forward_mode,
    "forward mode through a backward pass": forward_mode_through_a_backward_pass,
    "func.grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack((x, x.cos()))),
    "Hessian-vector product": lambda f, x: hvp(lambda x: f(x).sin().sum(), x, x.cos())[1],
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_every_derivative_is_the_layers_or_their_error(name, derivative, backend, monkeypatch):
    def attempt(module):
        try:
            return DERIVATIVES[derivative](lambda x: module(x, *others), x)
        except RuntimeError as error:
            return str(error)

    module, (x, *others) = build(name)
    with use_backend(backend):
        actual = attempt(module)
    if isinstance(expected := attempt(plain(module, monkeypatch)), str):
        # PyTorch lacks some derivatives of `grid_sample` and SiLU, and has no channels-last maps under `vmap`.
        assert name == "DCNv3" or (
            name in ("WMF", "WMF2", "node") and ("vmap" in derivative or "through" in derivative)
        )
        assert actual == expected if isinstance(actual, str) else actual.any()
    else:
        assert expected.any()
        assert_near(actual, expected)


def test_a_gradient_penalty_in_training(monkeypatch):
    def gradients(node):
        (dx,) = torch.autograd.grad(node(x, other).sin().sum(), x, create_graph=True)
        return [*torch.autograd.grad(dx.square().sum(), list(node.parameters())), *node.buffers()]

    node, (x, other) = build("node")
    x.requires_grad_()
    actual = gradients(copy.deepcopy(node.train()))
    for ours, exact in zip(actual, gradients(plain(node, monkeypatch)), strict=True):
        assert_near(ours, exact)


def squared(function):
    return functools.wraps(function)(lambda *arguments, **options: function(*arguments, **options).square())


def inner(module, kind):
    return next(layer for layer in module.modules() if isinstance(layer, kind))


def subclass(module, _):
    module.__class__ = type("Mine", (type(module),), {"_layer_by_layer": squared(type(module)._layer_by_layer)})


def without_statistics(module, _):
    norm = inner(module, nn.BatchNorm2d)
    norm.running_mean = norm.running_var = None


class Squaring(torch.Tensor):
    """Stands for a quantised or sharded weight."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return (squared(function) if function is F.conv2d else function)(*args, **kwargs or {})


def special_weight(module, _):
    conv = inner(module, nn.Conv2d)
    weight = conv.weight.detach().as_subclass(Squaring)
    del conv.weight
    conv.weight = weight


def patch(owner, name):
    return lambda _, monkeypatch: monkeypatch.setattr(owner, name, squared(getattr(owner, name)))


def set_on(kind, **values):
    return lambda module, _: [setattr(inner(module, kind), name, value) for name, value in values.items()]


CHANGES = {
    "Conv2d.forward": (FUSED, patch(nn.Conv2d, "forward"), "forward replaced"),
    "Conv2d._conv_forward": (FUSED, patch(nn.Conv2d, "_conv_forward"), "_conv_forward replaced"),
    "F.conv2d": (FUSED, patch(F, "conv2d"), "conv2d is replaced"),
    "SS2D._scan": (["WMF"], lambda _, m: m.setattr(SS2D, "_scan", lambda _, u: u), "_scan replaced"),
    "WMF2._scan": (["WMF2"], patch(WMF2, "_scan"), "_scan replaced"),
    "DCNv3._project_back": (["DCNv3"], patch(DCNv3, "_project_back"), "_project_back replaced"),
    "F.softplus": (["WMF2"], patch(F, "softplus"), "softplus is replaced"),
    "a subclass": (FUSED, subclass, "_layer_by_layer replaced"),
    "a subclass in a node": (["node"], lambda node, _: subclass(node.fusion, _), "fusion is a Mine"),
    "a tensor subclass": (FUSED, special_weight, "is a Squaring"),
    "LayerNorm without a bias": (["WMF", "WMF2", "node", "DCNv3"], set_on(nn.LayerNorm, bias=None), "bias is missing"),
    "LayerNorm without a gain": (["WMF", "DCNv3"], set_on(nn.LayerNorm, weight=None, bias=None), "weight is missing"),
    "BatchNorm without statistics": (["WMF", "WMF2", "node", "CBAM"], without_statistics, "running_mean is missing"),
    "BatchNorm without a gain": (["WMF", "CBAM"], set_on(nn.BatchNorm2d, weight=None), "weight is missing"),
    "one BatchNorm training": (["WMF", "CBAM"], set_on(nn.BatchNorm2d, training=True), "training"),
    "a conv with a new bias": (["WMF"], set_on(nn.Conv2d, bias=nn.Parameter(torch.ones(8))), "another bias"),
    "a narrower mix": (["WMF"], lambda wmf, _: setattr(wmf, "mix", nn.Conv2d(16, 4, 1)), "mix must have shape"),
}


@pytest.mark.parametrize(("change", "name"), [(change, name) for change in CHANGES for name in CHANGES[change][0]])
@torch.no_grad()
def test_a_changed_layer_runs_and_is_named(change, name, monkeypatch):
    (module, maps), (_, apply, reason) = build(name), CHANGES[change]
    assert explain(module, *maps) == {"": "fused"}
    before = module(*maps)
    apply(module, monkeypatch)
    assert reason in explain(module, *maps)[""]
    after = module(*maps)
    assert after.shape != before.shape or not torch.allclose(after, before, atol=1e-4)
    assert_near(after, use_fast_path(module, False)(*maps))


@pytest.mark.parametrize("name", FUSED)
@torch.no_grad()
def test_a_hook_on_all_modules(name):
    module, maps = build(name)
    hook = nn.modules.module.register_module_forward_hook(lambda layer, _, out: out + isinstance(layer, nn.Conv2d))
    with hook:
        assert explain(module, *maps)[""] == "layers: there is a hook on all modules"
        assert_near(module(*maps), use_fast_path(copy.deepcopy(module), False)(*maps))


def test_a_patch_from_before_the_import():
    script = """
import functools, torch
forward = torch.nn.Conv2d.forward
torch.nn.Conv2d.forward = functools.wraps(forward)(lambda *given: 2 * forward(*given))
import weave_fusion as wf
with wf.use_backend("cpu"):
    print(wf.explain(wf.WMF(8), *torch.ones(2, 1, 8, 2, 2))[""])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "layers: scan.ss2d.in_proj has its forward replaced\n"


def overwrite_the_first(module, x, y):
    x += module(x, y)
    return x


def overwrite_the_second(module, x, y):
    return module(x, y).relu_().sum() + y.relu_().sum()


@pytest.mark.parametrize(
    ("name", "use"), [("WMF", overwrite_the_first), ("WMF", overwrite_the_second), ("node", overwrite_the_second)]
)
def test_inputs_may_be_overwritten_where_the_layers_allow_it(name, use):
    module, maps = build(name)
    maps = [x.contiguous(memory_format=torch.channels_last).requires_grad_() for x in maps]
    fused, layers = (
        torch.autograd.grad(use(use_fast_path(module, fast), *(x.clone() for x in maps)).sin().sum(), maps)
        for fast in (True, False)
    )
    for ours, exact in zip(fused, layers, strict=True):
        assert_near(ours, exact)


def test_a_head_may_overwrite_the_necks_outputs():
    neck = WeaveBiFPN([4, 4, 4], 8, 2)
    maps = [x.contiguous(memory_format=torch.channels_last).requires_grad_() for x in pyramid([4, 4, 4], 6, 7)]
    fused, layers = (
        torch.autograd.grad(sum(x.mul_(2).sin().sum() for x in use_fast_path(neck, fast)(maps)), maps)
        for fast in (True, False)
    )
    for ours, exact in zip(fused, layers, strict=True):
        assert_near(ours, exact)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_autocast_gives_the_layers_dtype(name, dtype):
    module, maps = build(name)
    exact = module(*maps)
    with torch.autocast("cpu", torch.bfloat16):
        fused, layers = (use_fast_path(module, fast)(*(x.to(dtype) for x in maps)) for fast in (True, False))
    assert fused.dtype == layers.dtype
    assert_near(fused, exact, 16 * torch.finfo(torch.bfloat16).eps)


def test_explain_names_each_module_and_leaves_the_statistics():
    neck, maps = WeaveBiFPN([4, 4], 8, 1), pyramid([4, 4], 5, 6)
    use_fast_path(neck.layers[0].bottom_up[0].fusion, False)
    before = copy.deepcopy(neck.state_dict())
    assert explain(neck, maps) == {
        "layers.0.top_down.0": "fused",
        "layers.0.bottom_up.0": "layers: fusion has another fast_path",
        "layers.0.bottom_up.0.fusion": "layers: its fast path is off",
    }
    torch.testing.assert_close(neck.state_dict(), before, rtol=0, atol=0)
    with use_backend("portable"):
        assert set(explain(use_fast_path(neck), maps).values()) == {"layers: the back end is 'portable'"}
