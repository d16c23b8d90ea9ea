"""CUDA graphs for image sizes that keep coming: at these sizes a GPU mostly waits for launches."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion import backend_for

CALLS_BEFORE_CAPTURE = 2
MOST_GRAPHS = 8
MOST_SIZES = 1024
MOST_VALUES = 3 * 2**21  # Beyond two megapixels the kernels take longer than their launches.

Run = Callable[[Tensor], tuple[Tensor, ...]]


def _arithmetic() -> tuple[object, ...]:
    """The settings that choose the kernels, which a graph then keeps."""
    backends: Any = torch.backends
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    return autocast, backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision


class Pool:
    """Graphs that share their memory, which the allocator allows only to those captured on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.handle = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, module: nn.Module, example: Tensor) -> Run:
        with torch.inference_mode(False):
            given = example.clone()
        self.stream.wait_stream(torch.cuda.current_stream(example.device))
        # Autocast frees its cached copies of the weights when it ends, so a graph must make its own.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.cuda.device_of(example), torch.cuda.stream(self.stream), uncached, torch.inference_mode():
            module(given)  # Libraries set themselves up for each stream, which must not happen in a capture.
            try:
                graph, outputs = self._record(lambda: module(given), self.handle)
            except RuntimeError:
                self._recover(given)
                raise

        def replay(x: Tensor) -> tuple[Tensor, ...]:
            # Callers on different streams take turns, and each gets copies, since the memory is shared.
            current = torch.cuda.current_stream(x.device)
            current.wait_stream(self.stream)
            given.copy_(x)
            graph.replay()
            copies = tuple(output.clone() for output in outputs)
            self.stream.wait_stream(current)
            return copies

        return replay

    def _record(self, work: Callable[[], Any], handle: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        # Begun in inference mode, a capture would leave the random generator in tensors that no other could update.
        with (
            torch.inference_mode(False),
            torch.cuda.graph(graph, handle, self.stream, capture_error_mode="thread_local"),
            torch.inference_mode(),
        ):
            return graph, work()

    def _recover(self, x: Tensor) -> None:
        """When CUDA voids a capture, PyTorch 2.11 leaves its allocator and its random generator in the middle of it."""
        with suppress(RuntimeError):  # If the allocator has left the capture.
            torch._C._cuda_endAllocateToPool(x.device.index, self.handle)
            torch._C._cuda_releasePool(x.device.index, self.handle)
        self._record(x.clone, None)


class Replayer:
    """Calls a module in eval mode. A graph reads the weights where they are, so it follows updates made in place."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._lock = module, threading.Lock()
        # Walking the modules at each call would take about as long as a replay.
        self._tables = [table for layer in module.modules() for table in (layer._parameters, layer._buffers) if table]
        self._calls: Counter[object] = Counter()
        self._graphs: dict[object, Run] = {}
        self._has_failed = False

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        if not x.is_cuda or x.numel() > MOST_VALUES or self._has_failed:
            return self.module(x)
        key = (x.shape, x.dtype, self._addresses(), _arithmetic(), backend_for(x.new_empty(0).float()))
        with self._lock:
            if key not in self._graphs and self._is_due(key):
                self._capture(key, x)
            return self._graphs.get(key, self.module)(x)

    def _capture(self, key: object, x: Tensor) -> None:
        if not self._graphs:
            self._pool = Pool(x.device)
        try:
            self._graphs[key] = self._pool.capture(self.module, x)
        except RuntimeError as error:
            self._has_failed = True
            self._graphs.clear()  # Lack of memory is the likeliest cause.
            warnings.warn(f"running without CUDA graphs, since a capture failed: {error}", stacklevel=2)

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
