"""What each named recipe does to a network: its start, optimiser, schedule and loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from weaveface.errors import InputError
from weaveface.model.network import WeaveFace
from weaveface.settings import Recipe
from weaveface.training.adaptive_loss import adaptive_loss
from weaveface.training.initial import start_near_identity
from weaveface.training.loss import detection_loss
from weaveface.training.muon import Muon
from weaveface.training.optimizer import build_optimizer, set_one_cycle

WARM_UP, COOL_DOWN = 0.02, 0.8  # shares of the run
NORM_MOMENTUM = 0.02


def _trapezoid(progress: float) -> float:
    return max(min(0.02 + progress / WARM_UP, 1, (1 - progress) / COOL_DOWN), 0)


class Method(ABC):
    loss: Callable[..., torch.Tensor]
    can_be_graphed = False

    def __init__(self, network: WeaveFace, recipe: Recipe) -> None:
        self.network, self.recipe = network, recipe
        self.optimizer = self._build_optimizer()

    @abstractmethod
    def _build_optimizer(self) -> torch.optim.Optimizer: ...

    @abstractmethod
    def initialise(self) -> None:
        """Adjusts a new network's random weights."""

    @abstractmethod
    def schedule(self, progress: float) -> None: ...


class Paper(Method):
    """AdamW on one cycle, with matching by the anchors' IoU and hard-negative mining."""

    loss = staticmethod(detection_loss)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.network, self.recipe)

    def initialise(self) -> None:
        """The layers' own initial values are the paper's."""

    def schedule(self, progress: float) -> None:
        set_one_cycle(self.optimizer, self.recipe.lr, progress)


class Quick(Method):
    """Muon on a trapezoid, with matching by the predictions."""

    loss = staticmethod(adaptive_loss)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        return Muon.of(self.network, self.recipe.lr, self.recipe.weight_decay, spared=[*self.network.heads])

    def initialise(self) -> None:
        start_near_identity(self.network)

    def schedule(self, progress: float) -> None:
        height = _trapezoid(progress)
        for group in self.optimizer.param_groups:
            group["lr"] = height * self.recipe.lr
        # As the weights settle, the norms average more of these small batches.
        for norm in self._norms:
            norm.momentum = max(0.1 * height, 0.01)

    @cached_property
    def _norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.network.modules() if isinstance(module, nn.BatchNorm2d)]


class Long(Quick):
    """The quick method with nothing that changes but the rate, which on a GPU is a tensor that a CUDA graph reads."""

    can_be_graphed = True

    def __init__(self, network: WeaveFace, recipe: Recipe) -> None:
        super().__init__(network, recipe)
        for norm in self._norms:
            norm.momentum = NORM_MOMENTUM
        self._rate = torch.zeros((), device=next(network.parameters()).device)

    def schedule(self, progress: float) -> None:
        self._rate.fill_(_trapezoid(progress) * self.recipe.lr)
        for group in self.optimizer.param_groups:
            group.update(lr=self._rate, capturable=self._rate.is_cuda)


class Tune(Long):
    """The long method with the norms' statistics held: those of a few images would not suit any others."""

    def __init__(self, network: WeaveFace, recipe: Recipe) -> None:
        super().__init__(network, recipe)
        for norm in self._norms:
            norm.eval()

    def initialise(self) -> None:
        raise InputError("the tune recipe needs weights to start from: give --start-from")


METHODS: dict[str, Callable[[WeaveFace, Recipe], Method]] = {"paper": Paper, "quick": Quick, "long": Long, "tune": Tune}
