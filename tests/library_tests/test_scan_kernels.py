"""Each back end of the scan operator against the plain definition in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.harness import peak_megabytes
from helpers import BACKENDS, KERNELS, NATIVE, assert_near, device_of, is_interpreted, skip_if_slow_in_the_interpreter
from weave_fusion import use_backend
from weave_fusion.ops import portable, reference
from weave_fusion.ops.scan import scan
from weave_kernels.interface import ScanInputs

NAMES = ("y", "last", "du", "ddelta", "dA", "dB", "dC", "dskip", "dbias")
LAYOUTS = {
    "contiguous": lambda x: x,
    "tokens last": lambda x: x.permute(0, 3, 4, 1, 2).contiguous().permute(0, 3, 4, 1, 2),
    "sliced": lambda x: torch.cat((x, x), 4)[..., : x.shape[4]],
    "spaced": lambda x: torch.stack((x, x), 5)[..., 0],
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "shared": lambda x: x[:, :, :, :1].contiguous().expand_as(x),
}


FAST = [*KERNELS, "portable"]
pytestmark = pytest.mark.usefixtures("poisoned_memory")


def make(backend, shape, states=16, directions=1, decay=1.0, softplus=True, layouts=("contiguous",) * 4, dtype=None):
    with torch.device(device_of(backend)):
        groups, channels = shape[3:]
        raw = (
            torch.randn(shape),
            torch.randn(shape) if softplus else torch.rand(shape),
            *torch.randn(2, *shape[:4], states),
        )
        u, delta, B, C = (LAYOUTS[layout](x.to(dtype)) for layout, x in zip(layouts, raw, strict=True))
        A = -decay * (0.5 + torch.rand(groups, channels, states))
        return ScanInputs(
            u, delta, A, B, C, torch.randn(groups, channels), torch.rand(groups, channels), softplus, directions
        )


def outputs_and_gradients(run, inputs, through_last=False):
    inputs = inputs.with_tensors(x.detach().requires_grad_() for x in inputs.tensors)
    y, last = run(inputs)
    seeded = torch.Generator().manual_seed(1)
    dy, dlast = (torch.randn(x.shape, generator=seeded).to(x) for x in (y, last))
    return y, last, *torch.autograd.grad((y, last), inputs.tensors, (dy, dlast * through_last))


def in_float64(inputs):
    return inputs.with_tensors(x.double().cpu() for x in inputs.tensors)


def compare(backend, inputs, through_last=False, gradient_tolerance=1e-4):
    with use_backend(backend):
        actual = outputs_and_gradients(scan, inputs, through_last)
    expected = outputs_and_gradients(reference.scan, in_float64(inputs), through_last)
    for name, ours, exact in zip(NAMES, actual, expected, strict=True):  # Kernels flush denormals.
        assert_near(ours, exact, gradient_tolerance if name.startswith("d") else 1e-4, name, floor=1e-30)


@pytest.mark.parametrize("backend", FAST)
def test_any_shape_stride_and_decay(backend):
    few = is_interpreted(backend)

    @settings(max_examples=6 if few else 120)
    @given(st.data())
    def check(data):
        def pick(*choices):
            return data.draw(st.sampled_from(choices))

        directions = pick(1, 2, 4)
        size = pick((3, 11), (1, 1), (2, 1), (1, 31), (4, 8), *([] if few else [(1, 64), (13, 5), (7, 19)]))
        groups = directions if directions > 1 else pick(1, 3)
        shape = (
            pick(1, 1 if few and groups > 2 else 2),
            *size,
            groups,
            pick(3, 1, 16, 17, *([] if few else [32, 44, 130])),
        )
        layouts = [pick(*LAYOUTS) for _ in range(4)]
        states = pick(3, 1, 4, *([] if few else [16, 17, 40]))
        inputs = make(backend, shape, states, directions, pick(1.0, 1e-6, 50.0), pick(True, False), layouts)
        compare(backend, inputs, through_last=pick(False, True))

    check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "states", "directions", "layout"),
    [
        ((1, 5, 7, 4, 3), 2, 4, "shared"),
        ((1, 1, 66, 1, 33), 4, 1, "tokens last"),
        ((1, 2, 3, 2, 5), 35, 2, "contiguous"),
        ((1, 1, 3, 1, 2), 256, 1, "tokens last"),
    ],
    ids=["four directions", "two blocks of channels", "three passes of states", "the most states"],
)
def test_splits_of_the_work(backend, shape, states, directions, layout):
    if states == 256:
        skip_if_slow_in_the_interpreter(backend)
    compare(backend, make(backend, shape, states, directions, 0.1, layouts=[layout] * 4), backend != "mamba_ssm")


@pytest.mark.parametrize("backend", FAST)
def test_more_chunks_than_the_carry_has_segments(backend):
    skip_if_slow_in_the_interpreter(backend)
    compare(backend, make(backend, (1, 1, 1070, 1, 2), states=2, decay=1e-3), through_last=True)


@pytest.mark.parametrize("backend", FAST)
def test_fast_decay_costs_the_gradient_of_A_no_digits(backend):
    inputs = make(backend, (1, 1, 70, 1, 4), states=4, decay=20.0, softplus=False)
    compare(backend, inputs._replace(delta=inputs.delta * 0.1 + 1), gradient_tolerance=2e-5)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("shift", [-20.0, 100.0])
def test_extreme_steps_keep_their_relative_accuracy(backend, shift):
    inputs = make(backend, (1, 1, 9, 1, 4), states=4, decay=0.01)
    compare(backend, inputs._replace(bias=inputs.bias + shift, skip=inputs.skip * 0))


@pytest.mark.parametrize("backend", [*NATIVE, "portable"])
def test_200_000_tokens_with_almost_no_decay(backend):
    def closed_form(inputs):
        u, delta, A, B, C, skip, bias = inputs.tensors
        dt = torch.nn.functional.softplus(delta + bias)
        kept = (dt.cumsum(2)[..., None] * A).exp()
        h = kept * ((dt * u)[..., None] * B[..., None, :] / kept).cumsum(2)
        return (h * C[..., None, :]).sum(-1) + skip * u, h[:, 0, -1]

    inputs = make(backend, (1, 1, 200_000, 1, 4), states=4, decay=3e-6)
    with use_backend(backend):
        actual = outputs_and_gradients(scan, inputs)
    for name, ours, exact in zip(NAMES, actual, outputs_and_gradients(closed_form, in_float64(inputs)), strict=True):
        assert_near(ours, exact, name=name)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_state_stays_float32(backend, dtype):
    inputs = make(backend, (1, 1, 40, 1, 4), states=4, decay=1e-3, dtype=dtype)
    compare(backend, inputs, gradient_tolerance=torch.finfo(dtype).eps)  # Gradients are rounded once, to `dtype`.


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("poisoned", ["u", "delta", "B", "C"])
def test_nan_shows_in_its_own_image_only(backend, poisoned):
    inputs = make(backend, (2, 1, 5, 2, 3), states=3, directions=2)
    with use_backend(backend):
        clean = outputs_and_gradients(scan, inputs)
        getattr(inputs, poisoned)[0, 0, 2] = torch.nan
        dirty = outputs_and_gradients(scan, inputs)
    assert dirty[0][0, 0, 2].isnan().all()
    for name in ("y", "last", "du", "ddelta", "dB", "dC"):
        assert torch.equal(dirty[NAMES.index(name)][1], clean[NAMES.index(name)][1]), name


@pytest.mark.parametrize("backend", [*NATIVE, "portable"])
def test_every_run_gives_the_same_bits(backend):
    inputs = make(backend, (3, 30, 41, 2, 80), directions=2)
    with use_backend(backend):
        first, second = (outputs_and_gradients(scan, inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("layout", ["contiguous", "tokens last"])
def test_opcheck(backend, layout):
    inputs = make(backend, (2, 1, 3, 1, 3), states=2, layouts=[layout] * 4)
    inputs = inputs.with_tensors(x.requires_grad_() for x in inputs.tensors)
    assert set(torch.library.opcheck(torch.ops.weave_fusion.scan, (backend, *inputs)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("directions", [1, 2, 4])
def test_gradcheck(directions):
    inputs = in_float64(make("cpu", (1, 2, 3, directions, 2), 2, directions))
    tensors = [x.requires_grad_() for x in inputs.tensors]
    assert torch.autograd.gradcheck(lambda *given: scan(inputs.with_tensors(given)), tensors, fast_mode=True)


@pytest.mark.parametrize("directions", [1, 4])
def test_the_portable_scan_in_several_segments(monkeypatch, directions):
    monkeypatch.setattr("weave_fusion.ops.portable.MOST_UPDATES", 0)
    compare("portable", make("portable", (2, 10, 20, directions, 3), 2, directions, decay=1e-2), through_last=True)


def test_the_portable_backward_pass_never_holds_every_state(monkeypatch):
    monkeypatch.setattr("weave_fusion.ops.portable.MOST_UPDATES", 1 << 19)
    inputs = make("portable", (1, 1, 8192, 1, 32), states=64)
    with use_backend("portable"):
        peak = peak_megabytes(lambda: outputs_and_gradients(scan, inputs), "cpu")
    assert peak < 4e-6 * inputs.u.numel() * 64


@pytest.mark.parametrize("decay", [1e-6, 1.0, 50.0])
@pytest.mark.parametrize("shift", [-20.0, 0.0, 100.0])
def test_the_form_that_is_exported(decay, shift):
    inputs = make("portable", (2, 30, 41, 4, 3), 2, 4, decay)
    inputs = inputs._replace(bias=inputs.bias + shift, skip=inputs.skip * 0)
    exact = outputs_and_gradients(reference.scan, in_float64(inputs), True)
    for name, ours, expected in zip(NAMES, outputs_and_gradients(portable.scan, inputs, True), exact, strict=True):
        assert_near(ours, expected, name=name, floor=1e-30)


def test_offsets_past_2_to_the_31_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("weave_kernels.cpu.guards.ENABLED", False)  # It would copy all 8 GB.
    inputs = make("cpu", (2, 1, 40, 1, 16))
    sparse = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 1024)
    far_apart = sparse.as_strided(inputs.u.shape, (2**31, *inputs.u.stride()[1:])).copy_(inputs.u)
    assert torch.equal(scan(inputs._replace(u=far_apart))[0], scan(inputs)[0])


@pytest.mark.gpu
def test_offsets_past_2_to_the_31_on_the_gpu():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    one = make("triton", (1, 256, 256, 1, 128), states=1, dtype=torch.bfloat16)
    many = one.with_tensors(x.repeat(257, 1, 1, 1, 1) if x.ndim == 5 else x for x in one.tensors)
    assert_near(scan(many)[0][-1:], scan(one)[0])


@pytest.mark.gpu
def test_runs_on_the_tensors_gpu_and_the_current_stream():
    inputs, device = make("cpu", (1, 30, 40, 2, 32), directions=2), torch.cuda.device_count() - 1
    moved = inputs.with_tensors(x.to(device) for x in inputs.tensors)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        with torch.cuda.device(device):
            torch.cuda._sleep(10**8)  # A kernel on another stream would read u before it is doubled.
        y = scan(moved._replace(u=moved.u * 2))[0].cpu()
    assert_near(y, 2 * scan(inputs)[0])
