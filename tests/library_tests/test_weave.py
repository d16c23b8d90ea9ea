import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from weave_fusion import Deweave, Weave, deweave, weave

shapes = st.tuples(*[st.integers(0, 4)] * 4)
dtypes = st.sampled_from(
    [torch.float32, torch.float64, torch.half, torch.bfloat16, torch.uint8, torch.bool, torch.cfloat]
)
layouts = st.sampled_from(
    [lambda x: x, lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x.mT.contiguous().mT]
)


@given(shapes, dtypes, layouts, layouts)
def test_deweave_inverts_weave(shape, dtype, first, second):
    x1, x2 = (layout(torch.randint(0, 3, shape).to(dtype)) for layout in (first, second))
    woven = Weave()(x1, x2)
    assert woven.dtype == dtype
    assert woven.shape == (*shape[:3], 2 * shape[3])
    for column in range(shape[3]):
        assert torch.equal(woven[..., 2 * column], x1[..., column])
        assert torch.equal(woven[..., 2 * column + 1], x2[..., column])
    assert all(map(torch.equal, Deweave()(woven), (x1, x2)))
    assert torch.equal(weave(*deweave(woven)), woven)


@given(shapes, layouts)
def test_each_is_the_gradient_of_the_other(shape, layout):
    x1, x2 = (layout(torch.randn(shape)).requires_grad_() for _ in range(2))
    woven = torch.randn(*shape[:3], 2 * shape[3], requires_grad=True)
    assert all(map(torch.equal, torch.autograd.grad(weave(x1, x2), (x1, x2), woven), deweave(woven)))
    assert torch.equal(torch.autograd.grad(deweave(woven), woven, (x1, x2))[0], weave(x1, x2))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_memory_format_is_kept(memory_format):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=memory_format)
    assert weave(x, x).is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (torch.ones(1, 2, 3, 5), r"\[1, 2, 3, 4\].*\[1, 2, 3, 5\]"),
        (torch.ones(1, 2, 3, 4).half(), "float32.*float16"),
        (torch.ones(1, 2, 3, 4, device="meta"), "cpu.*meta"),
    ],
)
def test_mismatches_are_shown(other, message):
    with pytest.raises(ValueError, match=message):
        weave(torch.ones(1, 2, 3, 4), other)


def test_an_odd_width_is_not_woven():
    with pytest.raises(ValueError, match=r"even width.*\[1, 2, 3, 5\]"):
        deweave(torch.ones(1, 2, 3, 5))
