"""What a study consists of."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

Scores = dict[str, float]

SHORT = ", short"


class Variant(NamedTuple):
    neck: Mapping[str, Any]  # The options of the neck or the swap. Empty for the detector as it comes.
    share: float = 1.0  # Of the budget.


def with_short_run(variants: Mapping[str, Variant]) -> dict[str, Variant]:
    """Adds a run of the first variant on half the budget. Its AP at another variant's time can then be estimated."""
    name, baseline = next(iter(variants.items()))
    return {**variants, name + SHORT: baseline._replace(share=0.5)}


class Learner(nn.Module):
    """A detector in training. `forward` has fixed shapes and never waits for the device, so it can be a CUDA graph."""

    detector: Any
    optimizer: torch.optim.Optimizer

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        raise NotImplementedError

    def update(self, progress: float) -> None:
        """Takes a step with the gradients as they are."""
        raise NotImplementedError


@dataclass
class Study(ABC):
    data: Path
    folder: Path
    split: str = "test"  # The one that is scored. Designs are chosen on "val".

    name: ClassVar[str]
    variants: ClassVar[Mapping[str, Variant]]  # The first is the one that the others are compared with.
    batch_size: ClassVar[int]
    timed_size: ClassVar[tuple[int, int]]
    is_mixed: ClassVar[bool] = True  # It trains under bfloat16 autocast, where the device has that.

    @abstractmethod
    def detector(self, variant: str) -> nn.Module:
        """With new weights. It needs no data."""

    @abstractmethod
    def learner(self, variant: str, device: torch.device) -> Learner: ...

    @abstractmethod
    def batches(self, seed: int, step: int, device: torch.device, workers: int) -> Iterator[tuple[tuple, Any]]:
        """From that step on, without end: the arguments of `Learner.forward`, and the targets."""

    @abstractmethod
    def score(self, detector: Any, device: torch.device) -> Scores:
        """In percent. "AP" is the figure that is compared."""
