"""How the CPU's kernels share their work out: among more threads than sequences, and from plans."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import perturbed, pyramid
from library_tests import test_fused_node as nodes
from library_tests import test_scan_kernels as scans
from weave_fusion import WMF, WMF2, FusionNode
from weave_kernels.cpu import guards
from weave_kernels.cpu.stretches import launches

pytestmark = pytest.mark.usefixtures("poisoned_memory")
LONG_MEMORIES = [("weave", {"init": "mamba"}), ("weave2", {"memory": (2, 500)})]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_one_image_gives_sixteen_threads_work(threads):
    threads(16)
    assert [items for items, _ in launches(4, 9600, 256)] == [16, 16]
    assert [items for items, _ in launches(16, 9600, 256)] == [16]


@pytest.mark.parametrize(
    ("shape", "directions", "decay"),
    [((1, 1, 1000, 1, 3), 1, 1e-3), ((1, 19, 23, 4, 20), 4, 1e-2), ((2, 1, 193, 2, 16), 2, 1.0)],
)
def test_a_scan_in_stretches(threads, shape, directions, decay):
    threads(16)
    scans.compare("cpu", scans.make("cpu", shape, 5, directions, decay), through_last=True)


@pytest.mark.parametrize(("fusion", "options"), LONG_MEMORIES)
def test_a_node_in_stretches(threads, fusion, options):
    threads(16)
    nodes.compare("cpu", perturbed(FusionNode(40, fusion, **options)), pyramid([40, 40], 21, 33, batch=1))


@pytest.mark.parametrize(("fusion", "options"), LONG_MEMORIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_plan_follows_the_weights_the_maps_and_the_threads(threads, monkeypatch, fusion, options, dtype):
    monkeypatch.setattr("weave_kernels.cpu.node.layout.CACHED_FLOATS", 0)
    for count, batch, order in [(1, 3, 1), (1, 3, 1), (16, 1, 1), (16, 1, -1), (2, 1, 1), (16, 1, 1)]:
        threads(count)
        node = perturbed(FusionNode(40, fusion, **options)).to(dtype).eval()
        maps = [x.to(dtype) for x in pyramid([40, 40], 21, 33, batch)[::order]]
        monkeypatch.setattr(guards, "ENABLED", True)  # The checking mode has no plans.
        expected = node(*maps)
        monkeypatch.setattr(guards, "ENABLED", False)
        assert torch.equal(node(*maps), expected)


@pytest.mark.parametrize("kind", [WMF, WMF2])
def test_a_plan_made_for_one_map_given_twice_serves_two_maps_in_any_thread(kind, monkeypatch):
    def run(x1, x2):
        with torch.no_grad():
            return wmf(x1, x2)

    wmf = perturbed(kind(24)).eval()
    maps = [torch.randn(1, 11, 17, 24).permute(0, 3, 1, 2) for _ in range(17)]
    expected = list(map(run, maps, maps[1:]))
    monkeypatch.setattr(guards, "ENABLED", False)
    run(maps[0], maps[0])
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, maps, maps[1:]), expected))
