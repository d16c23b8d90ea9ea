"""Runs exported files in a process that cannot import the library."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.runtimes import RUNTIMES

ROOT = Path(__file__).parents[2]


def run_alone(folder, files, examples):
    """For each (runtime, path) of `files` and each tuple of inputs: the outputs, or the error with which it refused."""
    torch.save(examples, folder / "inputs.pt")
    command = [sys.executable, "-m", "tests.export_tests.alone", folder, json.dumps(files, default=str)]
    subprocess.run(command, cwd=ROOT, check=True)
    return torch.load(folder / "outputs.pt")


def _attempt(run, inputs):
    try:
        return [torch.from_numpy(np.array(x)) for x in run(*(x.contiguous().numpy() for x in inputs))]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["weave_fusion", "weave_kernels", "weaveface"]))
    torch.set_num_threads(2)  # On one thread OpenVINO drops its own errors, whatever the model.
    folder = Path(sys.argv[1])
    examples = torch.load(folder / "inputs.pt")
    runs = (RUNTIMES[runtime](Path(path)) for runtime, path in json.loads(sys.argv[2]))
    torch.save([[_attempt(run, inputs) for inputs in examples] for run in runs], folder / "outputs.pt")
