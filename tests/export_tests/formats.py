"""Each way to export a module, and the runtimes that take the file."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from export_tests.alone import run_alone
from helpers import ALL_TESTS, HAS_TORCHSCRIPT, assert_near


def free_sizes(inputs, any_size):
    """For a module whose `forward` takes `*inputs`."""
    return (tuple(dict.fromkeys((0, 2, 3), Dim.DYNAMIC) for _ in inputs),) if any_size else None


def trace(module, inputs, path, any_size):
    torch.jit.trace(module, inputs, check_trace=False).save(path)


def onnx_by_tracing(module, inputs, path, any_size):
    names = [f"input{index}" for index in range(len(inputs))]
    free = {name: [0, *range(2, x.ndim)] for name, x in zip(names, inputs, strict=True)}
    axes = {name: {axis: f"{name}_{axis}" if axis else "batch" for axis in free[name]} for name in names if any_size}
    torch.onnx.export(module, inputs, path, input_names=names, dynamic_axes=axes, opset_version=18, dynamo=False)


def onnx_by_default(module, inputs, path, any_size):
    torch.onnx.export(module, inputs, path, dynamic_shapes=free_sizes(inputs, any_size), external_data=False)


def convert_to_openvino(module, inputs, path, any_size):
    import openvino

    shapes = None if any_size else [x.shape for x in inputs]
    if HAS_TORCHSCRIPT:
        source = torch.jit.trace(module, inputs, check_trace=False)
    else:
        source = torch.export.export(module, inputs, dynamic_shapes=free_sizes(inputs, any_size))
    openvino.save_model(openvino.convert_model(source, input=shapes, example_input=inputs), path, False)


def export_program(module, inputs, path, any_size, save=torch.export.save):
    save(torch.export.export(module, inputs, dynamic_shapes=free_sizes(inputs, any_size)), path)


def compile_ahead(program, path):
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))


class Format(NamedTuple):
    write: Callable
    suffix: str
    runtimes: tuple[str, ...]


READ_ONNX = ("onnxruntime", "OpenVINO", "OpenCV")
FORMATS = {
    "TorchScript": Format(trace, ".pt", ("TorchScript",)),
    "ONNX by tracing": Format(onnx_by_tracing, ".onnx", READ_ONNX),
    "ONNX by default": Format(onnx_by_default, ".onnx", READ_ONNX),
    "OpenVINO": Format(convert_to_openvino, ".xml", ("OpenVINO",)),
    "torch.export": Format(export_program, ".pt2", ("torch.export",)),
    "AOTInductor": Format(partial(export_program, save=compile_ahead), ".pt2", ("AOTInductor",)),
}
if not HAS_TORCHSCRIPT:
    del FORMATS["TorchScript"]
QUICK_FORMATS = [name for name in FORMATS if name != "AOTInductor"]
TRACED = ("ONNX by tracing", *(("TorchScript", "OpenVINO") if HAS_TORCHSCRIPT else ()))


def at_least(*formats):
    """`torch.export` takes up to a minute for a model with the paper's nodes."""
    return QUICK_FORMATS if ALL_TESTS else list(formats)


class Flat(torch.nn.Module):
    """A model as a function from tensors to a tuple of tensors, which every format can hold."""

    def __init__(self, model, call=lambda model, *inputs: model(*inputs)):
        super().__init__()
        self.model, self.call = model, call
        self.eval()

    def forward(self, *inputs):
        return tuple(tree_leaves(self.call(self.model, *inputs)))


@torch.no_grad()
def write_files(module, inputs, folder, formats, any_size=False):
    """The runtime and the path of every pair to try."""
    files = []
    for name in formats:
        write, suffix, runtimes = FORMATS[name]
        write(module, inputs, path := folder / (name.replace(".", " ") + suffix), any_size)
        files += [(runtime, path) for runtime in runtimes]
    return files


@torch.no_grad()
def assert_files_compute(module, files, folder, examples, tolerance=1e-4, may_refuse=()):
    """At the inputs of `may_refuse`, an error will do as well as the right values."""
    tried = [*examples, *may_refuse]
    expected = [module(*inputs) for inputs in tried]
    for (runtime, path), results in zip(files, run_alone(folder, files, tried), strict=True):
        for index, (outputs, exact) in enumerate(zip(results, expected, strict=True)):
            name = f"{path.name} in {runtime}, example {index}"
            if isinstance(outputs, str):
                assert index >= len(examples), f"{name}: {outputs}"
                continue
            for ours, wanted in zip(outputs, exact, strict=True):
                assert_near(ours, wanted, tolerance, name)
