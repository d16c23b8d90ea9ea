import pytest
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from weaveface_tests.helpers import write_toy_dataset


@pytest.fixture(scope="session")
def golden(shared):
    return load_file(shared / "golden" / "weaveface.safetensors")


@pytest.fixture(scope="session")
def authors_state(golden):
    return {key.removeprefix("state/"): value for key, value in golden.items() if key.startswith("state/")}


@pytest.fixture
def toy_labels(tmp_path):
    return write_toy_dataset(tmp_path / "toy")


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """Accelerate keeps its device and precision for the life of the process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
