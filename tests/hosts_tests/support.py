"""Checks that every host gets."""

import os
import subprocess
import sys
from textwrap import dedent

import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from weave_fusion.hosts.gated import Gate

MODES = ["gated", "replace"]
# For Ultralytics. `amp` would download a model to check itself against.
QUICK = {"imgsz": 64, "batch": 4, "nbs": 4, "workers": 0, "plots": False, "amp": False, "device": "cpu"}


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def open_gates(model):
    """Behind closed gates, a fault in the new layers would not show."""
    for module in model.modules():
        if isinstance(module, Gate):
            nn.init.constant_(module.weight, 0.5)
    return model


def calibrate(model, *inputs):
    """Gives BatchNorm real statistics. With its initial ones, a deep untrained model's maps fade to nothing."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(*inputs)
    return model.eval()


def without_gradient(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]


def assert_same(actual, expected):
    """Equal to a thousandth of each tensor's largest value: other back ends round differently."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(torch.as_tensor(got), wanted, rtol=0, atol=1e-3 * wanted.detach().abs().max().item())


def in_a_new_process(code, folder, *, without_us=False):
    """Runs the code in the folder, and returns what it left in `result`."""
    ban = "sys.modules.update(weave_fusion=None, weave_kernels=None)" if without_us else ""
    script = f"import sys, torch\n{ban}\n{dedent(code)}\ntorch.save(result, 'result.pt')"
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return torch.load(folder / "result.pt")


def run_onnx(path, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: images.numpy()})
