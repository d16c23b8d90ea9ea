import gc
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from helpers import ALL_TESTS
from weave_kernels.cpu import guards

# Importing these would import Ultralytics ahead of the fixture that keeps it off the network.
collect_ignore = ["stored_files.py", "hosts_tests/cpu_workers.py"]
SHARED = Path(__file__).parents[2] / "shared"

if not torch.cuda.is_available() and find_spec("triton"):
    from interpreted_triton import interpret

    interpret()
import_module("efficientdet")  # It makes effdet importable on every torch.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers fill the cores; their threads would only spin.
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
gc.set_threshold(100_000)  # The compilers make millions of objects, and each full collection walks them all.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
# Shrinking a failure in Triton's interpreter takes ten minutes.
settings.register_profile("unshrunk", settings.get_profile("seeded"), phases=[Phase.explicit, Phase.generate])
settings.load_profile("unshrunk")


def pytest_configure(config):
    # Otherwise a broken kernel would pass its tests on the portable back end.
    config.addinivalue_line("filterwarnings", "error::weave_fusion.KernelWarning")


def pytest_collection_finish():
    if "ultralytics" in sys.modules:
        raise pytest.UsageError("a test file imports ultralytics, which patches Pillow: ask for its fixture instead")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slow") and not ALL_TESTS:
        pytest.skip("slow: set ALL_TESTS=1")
    torch.manual_seed(0)
    # The examples' long trainings would take three times as long, on kernels that the other tests have checked.
    guards.ENABLED = item.path.parent.name not in ("efficientdet_tests", "weaveface_tests")


@pytest.fixture(scope="session")
def shared():
    """Golden tensors and real data, which may not be redistributed and so live beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the data folder ../shared")
    return SHARED


@pytest.fixture
def poisoned_memory(monkeypatch):
    """In this mode PyTorch fills uninitialised memory with NaN, so an element that a kernel skips shows."""
    for limit in ("MOST_RETAINED", "MOST_RECYCLED"):
        monkeypatch.setattr(f"weave_kernels.cpu.memory.{limit}", 0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
