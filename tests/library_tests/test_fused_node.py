"""The fused node against the same module, layer by layer in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

from helpers import (
    ALL_TESTS,
    KERNELS,
    NATIVE,
    Recorder,
    assert_near,
    device_of,
    is_interpreted,
    needs,
    perturbed,
    pyramid,
    skip_if_slow_in_the_interpreter,
)
from weave_fusion import WMF, FusionNode, WeaveBiFPN, use_backend, use_fast_path

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def operators(module, *maps):
    with Recorder() as recorder:
        module(*maps)
    return recorder.names


def results(module, maps, dout, autocast=None):
    parameter = next(module.parameters())
    maps = [x.detach().to(parameter).requires_grad_() for x in maps]
    with torch.autocast(parameter.device.type, autocast, enabled=autocast is not None):
        with torch.no_grad():
            found = {"inference": copy.deepcopy(module).eval()(*maps)}
        found["out"] = module(*maps)
    inputs = {"own": maps[0], "neighbour": maps[1], **dict(module.named_parameters())}
    gradients = torch.autograd.grad(found["out"], list(inputs.values()), dout.to(found["out"]))
    return found | dict(zip(inputs, gradients, strict=True)) | dict(module.named_buffers())


def compare(backend, module, maps, tolerance=1e-4, dtype=torch.float32, autocast=None):
    """Gives the output's largest error."""
    module, maps = module.to(dtype), [x.to(dtype) for x in maps]
    dout = torch.randn_like(maps[0])
    with use_backend("reference" if maps[0].numel() < 10**5 else "portable"):
        expected = results(copy.deepcopy(module).to(device_of(backend), torch.float64), maps, dout)
    with use_backend(backend):
        actual = results(module.to(device_of(backend)), maps, dout, autocast)
    for name, exact in expected.items():
        # Where BatchNorm takes a shift out again, its gradient is 0 but for the rounding of terms like the gain's.
        is_zero = name.endswith("norm.bias") and exact.abs().max() < 1e-12
        floor = expected[name.replace("bias", "weight")].abs().max().item() if is_zero else 0.0
        if name == "input_weights":  # LayerNorm takes most of a scale out again, so this sum's terms nearly cancel.
            floor = (expected["own"].cpu() * maps[0]).norm().item()
        assert_near(actual[name], exact, tolerance, name, floor)
    return (actual["out"] - expected["out"]).abs().max().item()


@pytest.mark.parametrize("backend", KERNELS)
def test_any_width_size_and_mode(backend):
    few = is_interpreted(backend)

    @settings(max_examples=(5 if ALL_TESTS else 3) if few else 100)
    @given(st.data())
    def check(data):
        def pick(*choices):
            return data.draw(st.sampled_from(choices))

        torch.manual_seed(0)
        channels, divisor = pick((12, 2), (8, 1), (20, 4), *([] if few else [(64, 2), (88, 2), (160, 2)]))
        height, width = pick((2, 3), (4, 1), (1, 5), *([] if few else [(7, 9), (3, 25), (2, 50)]))
        source = pick(
            None,
            (-(-height // 2), -(-width // 2)),
            (2 * height, 2 * width - 1),
            (2 * height + 1, 2 * width),
            (height, width),
            (1, 1),
        )
        states = pick(3, 4 if few else 16)
        options = {"divisor": divisor, "scans": pick(2, 1, 4), "d_state": states, "init": pick("paper", "mamba")}
        module = perturbed((FusionNode if source else WMF)(channels, **options)).train(pick(True, False))
        maps = [torch.randn(2, channels, *size) for size in ((height, width), source or (height, width))]
        compare(backend, module, maps)

    check()


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("channels", "own", "neighbour", "resize"),
    [
        (136, (1, 2), (1, 1), "up"),
        (8, (5, 7), (2, 3), "up"),
        (8, (3, 4), (5, 8), "down"),
        (8, (2, 3), (5, 4), "up"),
        (8, (2, 3), (2, 3), "down"),
    ],
    ids=["several blocks of channels", "several tiles", "pooled", "interpolated to a smaller size", "equal sizes"],
)
def test_splits_of_the_work(backend, channels, own, neighbour, resize):
    if channels > 128:
        skip_if_slow_in_the_interpreter(backend)
    node = perturbed(FusionNode(channels, resize=resize, scans=1, d_state=2))
    compare(backend, node, [torch.randn(2, channels, *size) for size in (own, neighbour)])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("scans", [1, 4])
def test_a_cpu_batch_taken_a_few_images_at_a_time(training, scans, monkeypatch):
    monkeypatch.setattr("weave_kernels.cpu.node.layout.CACHED_FLOATS", 0)
    node = perturbed(FusionNode(40, scans=scans, d_state=5)).train(training)
    batch = 2 * torch.get_num_threads() + 1
    compare("cpu", node, [torch.randn(batch, 40, *size) for size in ((5, 7), (3, 4))])


@pytest.mark.parametrize("resize", ["up", "down"])
def test_a_cpu_scan_split_into_parts_of_its_channels(resize):
    node = perturbed(FusionNode(72, divisor=1, d_state=5, resize=resize))
    compare("cpu", node, [torch.randn(1, 72, *size) for size in ((3, 4), (6, 7))])


def test_a_cpu_batchs_variance_survives_a_large_mean():
    wmf, maps = WMF(8), torch.randn(2, 2, 8, 30, 41)
    nn.init.constant_(wmf.scan.norm.bias, 1000.0)
    wmf.scan.ss2d.in_bn.momentum = 1.0
    exact = copy.deepcopy(wmf).double()
    with torch.no_grad():
        wmf(*maps), exact(*maps.double())
    assert_near(wmf.scan.ss2d.in_bn.running_var, exact.scan.ss2d.in_bn.running_var)


def test_the_threads_may_change_between_the_passes():
    def gradient(*counts):
        torch.set_num_threads(counts[0])
        out = node(*maps)
        torch.set_num_threads(counts[1])
        return torch.autograd.grad(out.square().sum(), maps[0])[0]

    node, threads = perturbed(FusionNode(96, scans=1)), torch.get_num_threads()
    maps = [torch.randn(1, 96, 6, 9, requires_grad=True) for _ in range(2)]
    try:
        for counts in ((1, 3), (3, 1)):
            assert_near(gradient(*counts), gradient(1, 1), 1e-5, "own")
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("backend", KERNELS)
def test_ties_in_the_pool_and_a_weight_below_zero(backend):
    tied, other = torch.randint(-1, 2, (1, 8, 3, 6)).float(), torch.randn(1, 8, 2, 3)
    for weights, neighbour in (([0.7, 1.2], tied), ([-0.5, 1.0], other)):
        node = perturbed(FusionNode(8, scans=1, d_state=2)).eval()
        node.input_weights.data = torch.tensor(weights)
        compare(backend, node, [torch.randn(1, 8, 2, 3), neighbour])


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_results(backend, dtype):
    node = perturbed(FusionNode(8, scans=1, d_state=2))
    compare(backend, node, pyramid([8, 8], 2, 3), torch.finfo(dtype).eps * 2, dtype)


@needs("triton")
@pytest.mark.parametrize("precision", ["tf32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_products_round_their_operands(precision, monkeypatch):
    """TF32, which is the default, has the digits of float16. Triton's interpreter cannot multiply in bfloat16."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    autocast = None if precision == "tf32" else getattr(torch, precision)
    node, unit = perturbed(FusionNode(32, scans=1, d_state=2)), torch.finfo(autocast or torch.float16).eps
    error = compare("triton", node, pyramid([32, 32], 2, 4), (8 if autocast else 4) * unit, autocast=autocast)
    assert error > unit / 16


@pytest.mark.parametrize("fusion", ["weave", "weave2"])
@pytest.mark.parametrize(("channels", "resize"), [(64, "up"), (90, "up"), (22, "down")])
@pytest.mark.parametrize("training", [True, False])
def test_the_cpu_under_autocast(fusion, channels, resize, training):
    node, unit = perturbed(FusionNode(channels, fusion)).train(training), torch.finfo(torch.bfloat16).eps
    maps = pyramid([channels] * 2, 7, 53)[:: 1 if resize == "up" else -1]
    assert compare("cpu", node, maps, 8 * unit, autocast=torch.bfloat16) > unit / 16


@needs("triton")
def test_a_program_sums_a_weights_gradient_over_several_tiles(monkeypatch):
    monkeypatch.setattr("weave_kernels.triton.gradients._PROGRAMS", 1)
    compare("triton", perturbed(WMF(4, scans=1, d_state=1)), torch.randn(2, 1, 4, 3, 11))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "batch", "autocast"),
    [(64, 16, None), (64, 16, torch.bfloat16), (64, 2, torch.float16), (320, 2, None), (320, 2, torch.bfloat16)],
)
@pytest.mark.parametrize(("fusion", "options"), [("weave", {"init": "mamba"}), ("weave2", {})])
def test_a_batch_that_fills_a_gpu(channels, batch, autocast, fusion, options):
    for _ in range(2):  # A plan's second run takes another path.
        node, maps = perturbed(FusionNode(channels, fusion, **options)), pyramid([channels] * 2, 31, 40, batch)
        compare("triton", node, maps, 8 * torch.finfo(autocast).eps if autocast else 1e-4, autocast=autocast)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("neighbour", [(1, 2), (4, 6)])
def test_nan_in_the_neighbour_shows_in_its_own_image_only(backend, neighbour):
    node = perturbed(FusionNode(8, d_state=2, device=device_of(backend))).eval()
    maps = [torch.randn(2, 8, *size, device=device_of(backend)) for size in ((2, 3), neighbour)]
    with use_backend(backend), torch.no_grad():
        clean = node(*maps)
        maps[1][0, 3, 0, 1] = torch.nan
        dirty = node(*maps)
    assert dirty[0].isnan().all()
    assert torch.equal(dirty[1], clean[1])


@pytest.mark.parametrize("backend", NATIVE)
def test_every_run_gives_the_same_bits(backend):
    for maps in (pyramid([64, 64], 30, 41), pyramid([64, 64], 30, 41)[::-1]):
        node, dout = perturbed(FusionNode(64, device=device_of(backend))), torch.randn_like(maps[0])
        first, second = (results(copy.deepcopy(node), maps, dout) for _ in range(2))
        assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.parametrize("training", [False, True])
def test_opcheck(training):
    node = FusionNode(32).train(training)  # No padding, which is never read and so never written.
    with Recorder() as recorder:
        node(*pyramid([32, 32], 3, 4))
    ((operator, arguments),) = recorder.calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_the_default_call_is_fused():
    assert operators(WeaveBiFPN([4, 4, 4], 8, 1), pyramid([4, 4, 4], 5, 6)) == ["weave_fusion::node"] * 4
    assert operators(use_fast_path(WMF(8), False), *torch.randn(2, 1, 8, 2, 2)) == ["weave_fusion::scan"]


def test_a_compiled_call_is_fused_and_an_exported_one_is_not():
    wmf, maps, graphs = WMF(8).eval(), tuple(torch.randn(2, 1, 8, 2, 3)), []
    torch.compile(wmf, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(*maps)
    assert "weave_fusion.node" in graphs[0].code
    for strict in (False, True):
        assert "weave_fusion.node" not in torch.export.export(wmf, maps, strict=strict).graph_module.code


def sgd_step(wmf, maps):
    wmf(*maps).sum().backward()
    torch.optim.SGD(wmf.parameters(), 0.01).step()


def average_through_data(wmf, _):
    for x in (*wmf.parameters(), wmf.scan.ss2d.out_bn.running_var):
        x.data.mul_(0.9)  # No version counter notices this.


def replace_the_conv(wmf, _):
    wmf.scan.ss2d.conv = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4).to(wmf.mix.weight)


CHANGES = {
    "an optimiser step": sgd_step,
    "an EMA update": average_through_data,
    "load_state_dict": lambda wmf, _: wmf.load_state_dict(WMF(8).state_dict()),
    "a cast and back": lambda wmf, _: wmf.bfloat16().float(),
    "new running moments": lambda wmf, maps: wmf.train()(*maps),
    "another epsilon": lambda wmf, _: setattr(wmf.scan.ss2d.in_bn, "eps", 0.1),
    "a replaced layer": replace_the_conv,
    "another padding": lambda wmf, _: setattr(wmf.scan.ss2d.conv, "padding_mode", "replicate"),
    "a hook": lambda wmf, _: wmf.mix.register_forward_hook(lambda *call: 2 * call[2]),
    "pruning": lambda wmf, _: prune.l1_unstructured(wmf.mix, "weight", 0.5),
    "a parametrization": lambda wmf, _: parametrize.register_parametrization(wmf.scan.ss2d, "skip", nn.Tanh()),
}


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_of_the_module_shows_at_once(backend, change):
    wmf, maps = (
        perturbed(WMF(8, device=device_of(backend))).eval(),
        torch.randn(2, 2, 8, 3, 4, device=device_of(backend)),
    )
    with torch.no_grad():
        before = wmf(*maps)
    CHANGES[change](wmf, maps)
    with torch.no_grad():
        after = wmf.eval()(*maps)
        assert not torch.allclose(after, before, atol=1e-4)
        assert_near(after, use_fast_path(wmf, False)(*maps))


def test_weights_that_do_not_fit_never_reach_the_kernels():
    wmf, maps = WMF(8), torch.randn(2, 1, 8, 2, 2)
    with pytest.raises(ValueError, match=r"float16, but the weights are torch\.float32"):
        wmf(*maps.half())
    with pytest.raises(ValueError, match=r"one device, not on cpu and meta"):
        WMF(8, device="meta").eval()(*maps)
    with Recorder() as recorder:
        wmf(*maps)
    ((operator, arguments),) = recorder.calls
    for index, parameter in enumerate(operator._schema.arguments):
        if torch.is_tensor(x := arguments[index]) and x.numel() and parameter.name != "own":
            with pytest.raises(ValueError, match=r"must have shape|do not fit together|the node keeps"):
                operator(*arguments[:index], torch.cat((x, x)), *arguments[index + 1 :])


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", ["weave", "weave2"])
def test_a_cuda_graph_follows_its_inputs_and_weights(fusion):
    neck = WeaveBiFPN([8, 8], fusion=fusion, device="cuda").eval().requires_grad_(False)
    maps = pyramid([8, 8], 9, 7, device="cuda")
    neck(maps)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = neck(maps)
    maps[0].normal_()
    perturbed(neck)
    graph.replay()
    assert all(map(torch.equal, captured, neck(maps)))
