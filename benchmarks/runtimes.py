"""Loads an exported file into a runtime. It imports nothing of the library, so that tests can run it without."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

# Both report their use over the network otherwise.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")

Run = Callable[..., Sequence[Any]]


def in_onnxruntime(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow whatever runs next.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def in_openvino(path: Path, precision: str = "f32") -> Run:
    import openvino

    hints = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
    model = openvino.Core().compile_model(path, "CPU", hints | {"ENABLE_CPU_PINNING": False})
    return lambda *inputs: model(inputs).to_tuple()


def in_opencv(path: Path) -> Run:
    import cv2
    import onnx

    cv2.setNumThreads(torch.get_num_threads())
    network, graph = cv2.dnn.readNetFromONNX(str(path)), onnx.load(path).graph

    def run(*inputs: np.ndarray) -> Sequence[Any]:
        for given, x in zip(graph.input, inputs, strict=True):
            network.setInput(x, given.name)
        return network.forward([output.name for output in graph.output])

    return run


def _in_pytorch(load: Callable[[str], Any], path: Path) -> Run:
    model = load(str(path))
    return torch.no_grad()(lambda *inputs: [x.numpy() for x in tree_leaves(model(*map(torch.from_numpy, inputs)))])


RUNTIMES: dict[str, Callable[[Path], Run]] = {
    "onnxruntime": in_onnxruntime,
    "OpenVINO": in_openvino,
    "OpenCV": in_opencv,
    "TorchScript": partial(_in_pytorch, lambda path: torch.jit.load(path)),  # type: ignore[attr-defined]
    "torch.export": partial(_in_pytorch, lambda path: torch.export.load(path).module()),
    "AOTInductor": partial(_in_pytorch, lambda path: torch._inductor.aoti_load_package(path)),
}
