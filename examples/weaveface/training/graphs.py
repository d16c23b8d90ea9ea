"""A whole training step as one CUDA graph: launched one by one, its thousands of small kernels leave a GPU idle."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from weaveface.training.batches import Batch

EAGER_STEPS = 2  # They compile the kernels and make the optimiser's state.
SPARE_ROOM = 4  # times the faces of the batch that is captured


def padded(batch: Batch, faces: int) -> Batch:
    """With boxes without area up to that many faces. No anchor takes those."""
    missing = faces - len(batch.faces)
    return Batch(batch.images, F.pad(batch.faces, (0, 0, 0, missing)), F.pad(batch.owners, (0, missing)))


class GraphedStep:
    """Stands in for `step`, which must leave no gradients, and read whatever changes between steps from tensors."""

    def __init__(self, step: Callable[[Batch], Tensor]) -> None:
        self.step, self.calls, self.room = step, 0, -1
        self.stream = torch.cuda.Stream()

    def __call__(self, batch: Batch) -> Tensor:
        self.calls += 1
        if self.calls <= EAGER_STEPS:
            return self._warm_up(batch)
        if len(batch.faces) > self.room:
            self._capture(batch)
        for fixed, given in zip(self.batch, padded(batch, self.room), strict=True):
            fixed.copy_(given)
        self.graph.replay()
        return self.result.clone()

    def _warm_up(self, batch: Batch) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = self.step(batch)
        self.stream.synchronize()
        return result

    def _capture(self, batch: Batch) -> None:
        self.room = SPARE_ROOM * max(len(batch.faces), len(batch.images))
        self.batch = padded(batch._replace(images=batch.images.clone()), self.room)
        self.graph, self.result = torch.cuda.CUDAGraph(), torch.empty(0)  # Frees those of a smaller batch.
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
            self.result = self.step(self.batch)
