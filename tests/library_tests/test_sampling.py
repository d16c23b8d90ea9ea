"""DCNv3's sampling on Triton against its definition in float64."""

import json
import subprocess
import sys

import pytest
import torch

from helpers import Recorder, assert_near, device_of, needs, perturbed, slow
from weave_fusion import use_backend
from weave_fusion.modules.deformable import DCNv3, deformable_sample
from weave_fusion.ops import context

pytestmark = pytest.mark.usefixtures("poisoned_memory")
DEVICE = device_of("triton")


@use_backend("triton")
def sample(*tensors):
    return context.sample(context.SampleInputs(*tensors))


def make(shape, reach=2.0):
    return [torch.randn(*shape, 16), reach * torch.randn(*shape, 9, 2), 5 * torch.randn(*shape, 9)]


def output_and_gradients(run, tensors, dout):
    tensors = [x.detach().to(dout).requires_grad_() for x in tensors]
    out = run(*tensors)
    return out, *torch.autograd.grad(out, tensors, dout)


@needs("triton")
@pytest.mark.parametrize("shape", [(2, 5, 7, 2), (1, 1, 1, 1), (1, 2, 19, 4)])
@pytest.mark.parametrize("reach", [0.3, 3.0, 1e12])
def test_output_and_gradients(shape, reach):
    tensors, dout = make(shape, reach), torch.randn(*shape, 16)
    actual = output_and_gradients(sample, tensors, dout.to(DEVICE))
    expected = output_and_gradients(lambda v, o, w: deformable_sample(v, o, w.softmax(-1)), tensors, dout.double())
    for ours, exact in zip(actual, expected, strict=True):
        assert_near(ours, exact)


@needs("triton")
def test_whole_pixel_offsets_take_the_slope_to_the_right():
    """Where every DCNv3 starts. The sizes are powers of two, so that the definition's grid does not round."""
    tensors, dout = make((1, 4, 8, 1), reach=0.0), torch.randn(1, 4, 8, 1, 16)
    actual = output_and_gradients(sample, tensors, dout.to(DEVICE))
    expected = output_and_gradients(lambda v, o, w: deformable_sample(v, o, w.softmax(-1)), tensors, dout.double())
    assert_near(actual[2], expected[2])


@needs("triton")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_offset_spoils_its_own_pixel_only(bad):
    tensors = [x.to(DEVICE) for x in make((1, 3, 3, 1))]
    tensors[1][0, 1, 2, 0, 4, 0] = bad
    assert sample(*tensors).isnan().all(-1).flatten().nonzero().tolist() == [[5]]


@needs("triton")
def test_opcheck():
    tensors = [x.to(DEVICE).requires_grad_() for x in make((2, 3, 4, 2))]
    assert set(torch.library.opcheck(torch.ops.weave_fusion.sample, ("triton", *tensors)).values()) == {"SUCCESS"}


@needs("triton")
def test_shapes_that_do_not_fit_never_reach_the_kernels():
    values, offsets, logits = make((1, 3, 4, 2))
    with pytest.raises(ValueError, match=r"\[1, 2, 4, 2, 9\]"):
        sample(values, offsets, logits[:, 1:])


@needs("triton")
def test_the_layer_takes_the_kernels_by_itself():
    layer, x = perturbed(DCNv3(32, 16)).to(DEVICE), torch.randn(2, 5, 6, 32, device=DEVICE)
    with use_backend("triton"), Recorder() as recorder:
        fast = layer(x)
    assert recorder.names == ["weave_fusion::sample"]
    with use_backend("reference"):
        assert_near(fast, layer(x))


@needs("triton")
@pytest.mark.parametrize("capability", [slow(80), 90])
def test_the_triton_kernels_compile_once_for_all_sizes(capability):
    from offline_triton import environment_without_interpreter

    script = f"""
import torch, offline_triton
from weave_kernels.interface import SampleInputs
from weave_kernels.triton import sampling
def launch():
    for shape in (2, 5, 7, 2), (1, 1, 16, 2):
        x = torch.empty(*shape, 16)
        sampling.sample_forward(SampleInputs(x, x, x), x)
        sampling.sample_backward(SampleInputs(x, x, x), x, [x] * 3)
print(len(set(offline_triton.compile_launches({capability}, launch))))
"""
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment_without_interpreter())) == 2
    )
