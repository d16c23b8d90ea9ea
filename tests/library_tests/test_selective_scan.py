"""The public function against Mamba's recurrence, written out independently in Mamba's layout."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from helpers import BACKENDS, assert_near, device_of, needs, skip_if_slow_in_the_interpreter
from weave_fusion import selective_scan, use_backend

BATCH, CHANNELS, STATES, LENGTH = 2, 6, 3, 5
FORMS = {
    "per token": (BATCH, STATES, LENGTH),
    "2 groups": (BATCH, 2, STATES, LENGTH),
    "3 groups": (BATCH, 3, STATES, LENGTH),
    "constant": (CHANNELS, STATES),
}


def by_hand(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    def per_channel(x):
        if x.ndim == 2:
            return x[None, :, :, None].expand(BATCH, -1, -1, LENGTH)
        grouped = x.reshape(BATCH, -1, STATES, LENGTH)
        return grouped.repeat_interleave(CHANNELS // grouped.shape[1], 1)

    dt = delta if delta_bias is None else delta + delta_bias[:, None]
    dt = F.softplus(dt) if delta_softplus else dt
    B, C, h, outputs = per_channel(B), per_channel(C), 0, []
    for t in range(LENGTH):
        h = h * (A * dt[..., t, None]).exp() + B[..., t] * (dt * u)[..., t, None]
        outputs.append((C[..., t] * h).sum(2))
    y = torch.stack(outputs, 2) + (0 if D is None else D[:, None] * u)
    return y if z is None else y * z * z.sigmoid(), h


def arguments(B="per token", C="per token", extras=True):
    sequence = (BATCH, CHANNELS, LENGTH)
    given = {"u": torch.randn(sequence), "delta": torch.rand(sequence), "A": -torch.rand(CHANNELS, STATES)}
    given |= {"B": torch.randn(FORMS[B]), "C": torch.randn(FORMS[C])}
    if extras:
        given |= {"D": torch.randn(CHANNELS), "z": torch.randn(sequence), "delta_bias": torch.randn(CHANNELS)}
    return given


def test_the_signature_is_mambas():
    names = "u delta A B C D z delta_bias delta_softplus return_last_state"
    assert " ".join(inspect.signature(selective_scan).parameters) == names


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("B", "C", "extras"),
    [
        ("per token", "per token", False),
        ("2 groups", "2 groups", True),
        ("2 groups", "3 groups", True),
        ("constant", "2 groups", True),
        ("per token", "constant", True),
        ("constant", "constant", False),
    ],
)
def test_outputs_and_gradients(backend, B, C, extras):
    if "constant" in (B, C):
        skip_if_slow_in_the_interpreter(backend)
    given = arguments(B, C, extras)
    ours = {name: x.to(device_of(backend), copy=True).requires_grad_() for name, x in given.items()}
    exact = {name: x.double().requires_grad_() for name, x in given.items()}
    with use_backend(backend):
        y, last = selective_scan(**ours, delta_softplus=extras, return_last_state=True)
        y.square().sum().backward()
    exact_y, exact_last = by_hand(**exact, delta_softplus=extras)
    exact_y.square().sum().backward()
    assert y.is_contiguous()
    assert_near(y, exact_y)
    assert_near(last, exact_last)
    for name in given:
        assert_near(ours[name].grad, exact[name].grad, name=name)


@pytest.mark.gpu
@needs("mamba_ssm")
def test_agrees_with_mamba_ssm_itself():
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    given = {name: x.cuda() for name, x in arguments("2 groups", "2 groups").items()}
    options = {"delta_softplus": True, "return_last_state": True}
    for ours, theirs in zip(selective_scan(**given, **options), selective_scan_fn(**given, **options), strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_output_has_the_dtype_of_u(dtype):
    given = {name: x.to(dtype) if x.ndim == 3 else x for name, x in arguments().items()}
    y, last = selective_scan(**given, delta_softplus=True, return_last_state=True)
    assert (y.dtype, last.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    exact, _ = by_hand(**{name: x.double() for name, x in given.items()}, delta_softplus=True)
    assert_near(y, exact, max(torch.finfo(dtype).eps, 1e-12))


def test_autocast_takes_mixed_precisions_and_narrows_nothing():
    given = arguments()
    rounded = given["B"].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = selective_scan(**given | {"B": rounded})
    assert torch.equal(y, selective_scan(**given | {"B": rounded.float()}))


@pytest.mark.parametrize("B", ["2 groups", "constant"])
def test_compiles_whole(B):
    given = arguments(B)
    compiled = torch.compile(selective_scan, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(compiled(**given), selective_scan(**given))


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty_inputs(batch, length):
    u, B, A = torch.ones(batch, 4, length), torch.ones(batch, 3, length), torch.ones(4, 3, requires_grad=True)
    y, last = selective_scan(u, u, A, B, B, return_last_state=True)
    y.sum().backward()
    assert y.shape == u.shape
    assert torch.equal(last, torch.zeros(batch, 4, 3))
    assert torch.equal(A.grad, torch.zeros(4, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"u": torch.ones(6, 5)}, r"u must .* not \[6, 5\]"),
        ({"delta": torch.ones(2, 6, 4)}, r"delta must have shape \[2, 6, 5\], not \[2, 6, 4\]"),
        ({"A": torch.ones(6, 257)}, r"256 states.*\[6, 257\]"),
        ({"A": torch.ones(6, 3, dtype=torch.cfloat)}, "A must be .* not torch.complex64"),
        ({"B": torch.ones(2, 5, 3)}, r"B must have shape \[2, 3, 5\], not \[2, 5, 3\]"),
        ({"C": torch.ones(2, 4, 3, 5)}, "4 groups of C do not divide the 6 channels"),
        ({"D": torch.ones(5)}, r"D must have shape \[6\], not \[5\]"),
        ({"z": torch.ones(2, 6, 5).half()}, "u has torch.float32, z has torch.float16"),
        ({"D": torch.ones(6, device="meta")}, "u has cpu.*D has meta"),
    ],
)
def test_errors_show_the_offending_values(change, message):
    with pytest.raises(ValueError, match=message):
        selective_scan(**arguments() | change)
