"""The modules against tensors from the authors' architecture."""

import pytest
import torch
from safetensors.torch import load_file

from helpers import BACKENDS, assert_near, device_of, is_interpreted, skip_if_slow_in_the_interpreter
from weave_fusion import WMF, WeaveBiFPN, load_authors_state, use_backend
from weave_fusion.modules.authors import authors_keys


def below(tensors, prefix):
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("channels", "divisor", "scans"), [(64, 2, 2), (48, 1, 4), (80, 4, 2)])
def test_wmf(shared, backend, channels, divisor, scans):
    skip_if_slow_in_the_interpreter(backend)
    golden = load_file(shared / f"golden/wmf_c{channels}_n{divisor}_s{scans}.safetensors", device_of(backend))
    wmf = WMF(channels, divisor, scans, device=device_of(backend))
    load_authors_state(wmf, below(golden, "state/"))
    x1, x2 = golden["x1"].requires_grad_(), golden["x2"].requires_grad_()
    with use_backend(backend):
        with torch.no_grad():
            assert_near(wmf.eval()(x1, x2), golden["eval/y"])
        y = wmf.train()(x1, x2)
    y.backward(golden["dy"])
    assert_near(y, golden["train/y"])
    theirs = authors_keys(wmf)
    found = {"grad/x1": x1.grad, "grad/x2": x2.grad}
    found |= {f"grad/{theirs[name]}": parameter.grad for name, parameter in wmf.named_parameters()}
    found |= {f"after/{theirs[name]}": buffer for name, buffer in wmf.named_buffers()}
    assert found.keys() == below(golden, "train/").keys() - {"y"}
    for name, value in found.items():
        # With no passed channels BatchNorm removes this bias: its true gradient is 0, and the file holds rounding.
        is_zero = divisor == 1 and name == "grad/norm_full.bias"
        assert_near(value.flatten(), golden[f"train/{name}"].flatten(), name=name, floor=float(is_zero))


@pytest.mark.parametrize("backend", BACKENDS)
def test_neck(shared, backend):
    if is_interpreted(backend):
        pytest.skip("takes too long in Triton's interpreter")
    golden = load_file(shared / "golden/weaveface.safetensors", device_of(backend))
    neck = WeaveBiFPN([16, 16, 16], device=device_of(backend)).eval()
    load_authors_state(neck, below(golden, "state/weave_bifpn."))
    with use_backend(backend), torch.no_grad():
        levels = neck([golden[f"tap/pre_cbam/{level}"] for level in range(3)])
    for level, x in enumerate(levels):
        assert_near(x, golden[f"tap/neck/{level}"])


def test_a_state_that_does_not_fit_is_explained_and_loads_nothing(shared):
    state = below(load_file(shared / "golden/wmf_c64_n2_s2.safetensors"), "state/")
    del state["mamba.Ds"]
    state |= {"stray": torch.ones(1), "mamba.A_logs": torch.ones(16, 64)}
    wmf = WMF(64)
    before = wmf.mix.weight.clone()
    with pytest.raises(
        ValueError, match=r"(?s)missing.*mamba\.Ds.*left over.*stray.*A_logs is \[16, 64\], not \[64, 16\]"
    ):
        load_authors_state(wmf, state)
    assert torch.equal(wmf.mix.weight, before)


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="not a Identity"):
        load_authors_state(torch.nn.Identity(), {})
    with pytest.raises(ValueError, match="WMF nodes only"):
        load_authors_state(WeaveBiFPN([4, 4], 8, fusion="sum"), {})
