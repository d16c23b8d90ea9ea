"""CUDA graphs for image sizes that keep coming: at these sizes a GPU mostly waits for launches."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion import backend_for

CALLS_BEFORE_CAPTURE = 2
MOST_GRAPHS = 8
MOST_SIZES = 1024
MOST_VALUES = 3 * 2**21  # Beyond two megapixels the kernels take longer than their launches.

Run = Callable[[Tensor], tuple[Tensor, ...]]


def capture(module: nn.Module, example: Tensor, pool: Any) -> Run:
    given, graph = example.clone(), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(example.device)
    with torch.cuda.device_of(example), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        outputs = module(given)

    def replay(x: Tensor) -> tuple[Tensor, ...]:
        given.copy_(x)
        graph.replay()
        return tuple(output.clone() for output in outputs)  # The graphs share their memory.

    return replay


class Replayer:
    """Calls a module in eval mode. A graph reads the weights where they are, so it follows updates made in place."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._lock = module, threading.Lock()
        # Walking the modules at each call would take about as long as a replay.
        self._tables = [table for layer in module.modules() for table in (layer._parameters, layer._buffers) if table]
        self._calls: Counter[object] = Counter()
        self._graphs: dict[object, Run] = {}

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        if not x.is_cuda or x.numel() > MOST_VALUES:
            return self.module(x)
        key = (
            x.shape,
            x.dtype,
            self._addresses(),
            torch.is_autocast_enabled("cuda"),
            backend_for(x.new_empty(0).float()),
        )
        with self._lock:
            if key not in self._graphs and self._is_due(key):
                if not self._graphs:
                    self._pool = torch.cuda.graph_pool_handle()
                self._graphs[key] = capture(self.module, x, self._pool)
            return self._graphs.get(key, self.module)(x)

    def _addresses(self) -> int:
        """Changes when a weight is moved or replaced, after which an old graph would read freed memory."""
        return hash(tuple(x.data_ptr() for table in self._tables for x in table.values() if x is not None))

    def _is_due(self, key: object) -> bool:
        """Counts a call. When full, starts afresh: a pool gives its memory back only once all its graphs are gone."""
        self._calls[key] += 1
        is_due = self._calls[key] > CALLS_BEFORE_CAPTURE
        if len(self._calls) > MOST_SIZES or (is_due and len(self._graphs) == MOST_GRAPHS):
            self._calls.clear()
            self._graphs.clear()
        return is_due
