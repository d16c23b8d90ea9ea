"""What every module owes PyTorch."""

import copy
import io
import pickle
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from helpers import BACKENDS, NATIVE, assert_near, device_of, perturbed, pyramid, slow
from weave_fusion import FUSIONS, NECKS, SS2D, WMF2, Deweave, FusionNode, Weave, use_backend, use_fast_path


class Case(nn.Module):
    """Any module of the library, as a function from maps to a list of maps."""

    def __init__(self, name, **factory):
        super().__init__()
        self.name = name
        if name in NECKS:
            self.module = NECKS[name]([8, 8], 8, 1, d_state=4, **factory)
        elif name in FUSIONS:
            self.module = FUSIONS[name](8, **factory)
        elif name == "weave and deweave":
            self.module = nn.ModuleList([Weave(), Deweave()])
        else:
            self.module = SS2D(8, scans=4, **factory) if name == "ss2d" else FusionNode(8, scans=1, **factory)

    @property
    def has_scan(self):
        return any(isinstance(module, SS2D | WMF2) for module in self.modules())

    def example(self, height=6, width=10, batch=2, **options):
        maps = pyramid([8, 8], height, width, batch, **options)
        if self.name in NECKS or self.name == "node":
            return tuple(maps)
        return (maps[0],) if self.name == "ss2d" else (maps[0], torch.randn_like(maps[0]))

    def forward(self, *maps):
        if self.name == "weave and deweave":
            return [2 * x for x in self.module[1](self.module[0](*maps))]
        return self.module(maps) if self.name in NECKS else [self.module(*maps)]


NAMES = ["weave and deweave", "ss2d", "node", *FUSIONS, *NECKS]
OTHER_SIZES = [(7, 13, 3), (12, 5, 2)]


@pytest.fixture(params=NAMES)
def case(request):
    return perturbed(Case(request.param)).eval()


# Compilers take seconds for each scan, and these cases have the code of others.
REPEATS = ("fpn", "panet", "weave", "node", "sum_ss2d", "concat_ss2d")
few_cases = pytest.mark.parametrize("case", [slow(x) if x in REPEATS else x for x in NAMES], indirect=True)


def assert_all_near(actual, expected, tolerance=1e-4):
    for ours, exact in zip(actual, expected, strict=True):
        assert_near(torch.as_tensor(ours), exact, tolerance)


def step(case, run, maps):
    """The outputs, and all gradients as one vector: some, such as a bias before a BatchNorm, are only rounding."""
    maps = [x.detach().requires_grad_() for x in maps]
    outputs = run(*maps)
    gradients = torch.autograd.grad(sum(x.float().sin().sum() for x in outputs), [*maps, *case.parameters()])
    return [*outputs, torch.cat([gradient.flatten() for gradient in gradients])]


def every_size_dynamic(maps):
    return (tuple({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC} for _ in maps),)


@few_cases
def test_compiles_once_for_all_sizes(case):
    torch.compiler.reset()
    compiled = torch.compile(case.train(), fullgraph=True, dynamic=True, backend="aot_eager")
    for index, size in enumerate([(6, 10, 2), (14, 18, 3)]):
        maps = case.example(*size)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_all_near(step(case, compiled, maps), step(case, case, maps))


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("name", ["bifpn", "sum_ss2d", "weave2"])
@pytest.mark.slow
def test_compiles_with_inductor(backend, name):
    case = perturbed(Case(name, device=device_of(backend)))
    maps, twin = case.example(device=device_of(backend)), copy.deepcopy(case)
    assert_all_near(step(case, torch.compile(case, fullgraph=True, dynamic=True), maps), step(twin, twin, maps))
    assert_all_near(case.buffers(), twin.buffers())


@pytest.mark.parametrize("backend", ["auto", "cpu"])
@few_cases
def test_torch_export(case, backend):
    """Free sizes take PyTorch seconds for each portable scan, so `export_tests` has those."""
    maps, saved, keeps_kernels = case.example(), io.BytesIO(), backend == "cpu"
    with use_backend(backend):
        program = torch.export.export(case, maps, dynamic_shapes=every_size_dynamic(maps) if keeps_kernels else None)
    assert ("ops.weave_fusion" in program.graph_module.code) == (case.has_scan and keeps_kernels)
    torch.export.save(program, saved)
    saved.seek(0)
    exported = torch.export.load(saved).module()
    for maps in (case.example(*size) for size in (OTHER_SIZES if keeps_kernels else [()])):
        assert_all_near(exported(*maps), case(*maps))


@pytest.mark.parametrize("dynamo", [True, False], ids=["default exporter", "TorchScript exporter"])
@few_cases
def test_onnx(case, dynamo, tmp_path):
    maps, path = case.example(), tmp_path / "model.onnx"
    names = [f"map{index}" for index in range(len(maps))]
    is_fixed = dynamo and case.has_scan
    if dynamo:
        sizes = None if is_fixed else every_size_dynamic(maps)
        torch.onnx.export(case, maps, path, input_names=names, dynamic_shapes=sizes)
    else:
        axes = {name: {0: "batch", 2: f"{name}_height", 3: f"{name}_width"} for name in names}
        torch.onnx.export(case, maps, path, input_names=names, dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(path)
    for maps in (case.example(*size) for size in ([()] if is_fixed else [*OTHER_SIZES, (3, 4, 1)])):
        assert_all_near(session.run(None, {name: x.numpy() for name, x in zip(names, maps, strict=True)}), case(*maps))


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("how", ["autocast", "cast"])
def test_low_precision(case, backend, dtype, how):
    device = device_of(backend)
    maps = case.to(device).example(device=device)
    exact = step(case, case, maps)
    if how == "cast":
        low = step(case, case.to(dtype), [x.to(dtype) for x in maps])
        assert all(x.dtype == dtype for x in low)
    else:
        low = step(case, torch.autocast(device, dtype)(case.forward), maps)
    assert_all_near(low, exact, 16 * torch.finfo(dtype).eps)


def test_memory_format_follows_the_input(case):
    maps = case.example()
    expected = case(*maps)
    actual = case.to(memory_format=torch.channels_last)(
        *(x.contiguous(memory_format=torch.channels_last) for x in maps)
    )
    assert all(x.is_contiguous() for x in expected)
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in actual)
    assert_all_near(actual, expected)


def test_copies(case):
    maps = case.example()
    expected, reloaded = case(*maps), Case(case.name).eval()
    reloaded.load_state_dict(case.state_dict())
    for twin in (copy.deepcopy(case), pickle.loads(pickle.dumps(case)), reloaded):
        assert all(map(torch.equal, twin(*maps), expected))


def test_meta_device(case):
    meta, maps = Case(case.name, device="meta"), case.example()
    assert all(x.is_meta for x in meta.state_dict().values())
    assert [x.shape for x in meta(*case.example(device="meta"))] == [x.shape for x in case(*maps)]
    meta.to_empty(device="cpu")
    for parameter in meta.parameters():
        nn.init.constant_(parameter, torch.nan)
    for module in meta.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(x.isfinite().all() for x in meta(*maps))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, reentrant):
    maps, twin = case.train().example(requires_grad=True), copy.deepcopy(case)
    for outputs in (checkpoint(lambda *x: tuple(case(*x)), *maps, use_reentrant=reentrant), twin(*maps)):
        sum(x.sin().sum() for x in outputs).backward()
    assert all(
        torch.equal(ours.grad, plain.grad) for ours, plain in zip(case.parameters(), twin.parameters(), strict=True)
    )


def test_sync_batch_norm_conversion(case):
    maps, converted = case.example(), nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(case))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in converted.modules())
    for training in (False, True):
        assert_all_near(converted.train(training)(*maps), case.train(training)(*maps))


def train_in_two_processes(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for name in NAMES[1:]:
        case = Case(name)
        parallel = DistributedDataParallel(case)
        for _ in range(2):  # A parameter without a gradient fails the second step.
            torch.manual_seed(rank)
            sum(x.sin().sum() for x in parallel(*case.example())).backward()
        gradient = torch.cat([parameter.grad.flatten() for parameter in case.parameters()])
        torch.save(gradient, f"{store}-{name}-{rank}")
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    torch.multiprocessing.spawn(train_in_two_processes, (tmp_path / "store",), nprocs=2)
    for name in NAMES[1:]:
        first, second = (torch.load(tmp_path / f"store-{name}-{rank}") for rank in range(2))
        assert first.any()
        assert torch.equal(first, second)


def count_flops(case, maps):
    with FlopCounterMode(display=False) as counter:
        case(*maps)
    return counter.get_total_flops()


def test_flops_grow_with_the_batch(case):
    one, three = (count_flops(case, case.example(batch=batch)) for batch in (1, 3))
    assert three == 3 * one
    assert (one > 0) == (case.name != "weave and deweave")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fast", [True, False], ids=["fused", "layer by layer"])
def test_flops_are_the_papers_on_every_backend(backend, fast):
    case = use_fast_path(Case("weave", device=device_of(backend)), fast)
    channels, scanned, states, rank, scans = 8, 4, 16, 1, 2
    per_token = scanned * (3 * scanned + 9 + scans * (2 * rank + 2 * states + 5 * states + 1))
    with use_backend(backend):
        flops = count_flops(case, case.example(1, 3, batch=1, device=device_of(backend)))
    assert flops == 2 * 3 * (2 * per_token + 2 * channels**2)
