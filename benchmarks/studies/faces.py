"""Study 1: WeaveFace, with one layer of the neck and the light head, from random weights on WIDER FACE."""

from collections.abc import Iterator
from itertools import count
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks.studies.study import Learner, Scores, Study, Variant, with_short_run
from weave_fusion import WMF2
from weaveface.detector import Detector
from weaveface.model.network import WeaveFace
from weaveface.settings import BENCHMARK_THRESHOLD, Config, Recipe
from weaveface.training.batches import batches, decode_all, share_of_step
from weaveface.training.dataset import read_examples
from weaveface.training.recipes import METHODS
from weaveface.training.validation import Validation

EVERY = 8  # One validation image in so many is scored.


class Forgetful(WMF2):
    """The same layers, but each token's state holds only what that token wrote."""

    def _scan(self, u: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
        own = 1 + 2 * dt * (B * C).sum(2, keepdim=True)
        return (u.unflatten(2, (dt.shape[2], -1)) * own.unsqueeze(3)).flatten(2)


NODES = {
    "sum": Variant({"fusion": "sum"}),
    "WMF": Variant({"fusion": "weave"}),
    "weave2": Variant({"fusion": "weave2"}),
    "weave2, no memory": Variant({"fusion": Forgetful}),
}


def _recipe(seed: int = 0) -> Recipe:
    return Recipe.named("quick", batch_size=Faces.batch_size, size=336, seed=seed)


class _Learner(Learner):
    def __init__(self, detector: WeaveFace) -> None:
        super().__init__()
        self.detector, self.method = detector, METHODS["long"](detector, _recipe())
        self.method.initialise()
        self.optimizer = self.method.optimizer

    def forward(self, images: Tensor) -> Any:
        return tuple(self.detector(images))

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return self.method.loss(outputs, *targets).sum()

    def update(self, progress: float) -> None:
        self.method.schedule(progress)
        self.optimizer.step()


class Faces(Study):
    """The data is a folder with `train/label.txt`, `train/images`, `val/images` and `ground_truth`."""

    name, batch_size, timed_size = "faces", 4, (480, 640)
    variants = with_short_run(NODES)

    def detector(self, variant: str) -> WeaveFace:
        return WeaveFace(Config(layers=1, head="light", **self.variants[variant].neck))

    def learner(self, variant: str, device: torch.device) -> Learner:
        return _Learner(self.detector(variant).to(device))

    def batches(self, seed: int, step: int, device: torch.device, workers: int) -> Iterator[tuple[tuple, Any]]:
        examples, _ = read_examples(self.data / "train" / "label.txt")
        examples = examples[::2]  # Each seed holds them decoded on the device.
        places = (share_of_step(each, self.batch_size, 0, 1) for each in count(step))
        anchors = None
        for images, *faces in batches(examples, _recipe(seed), places, device, decode_all(examples, device), workers):
            anchors = WeaveFace().anchors(images) if anchors is None else anchors
            yield (images,), (anchors, *faces)

    def score(self, detector: Any, device: torch.device) -> Scores:
        """On the CPU: cuDNN takes seconds to plan for each new size of image."""
        validation = Validation(self.data / "val" / "images", self.data / "ground_truth", EVERY)
        levels = validation(Detector(detector, BENCHMARK_THRESHOLD, device="cpu", close_ups=False))
        return {name: float(ap) for name, ap in {"AP": fmean(levels.values()), **levels}.items()}
