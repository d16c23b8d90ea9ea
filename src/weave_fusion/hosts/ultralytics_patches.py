"""Two of Ultralytics' methods, wrapped for models with a WMF neck. For any other model they do what they did.

Its trainer builds both the model and the optimizer anew, in each process, and calls nothing on a layer meanwhile. A
callback would not do either: checkpoints do not hold callbacks.
"""

from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from functools import cache, wraps
from typing import Any

from torch import nn

from weave_fusion.hosts.gated import FittedNeck
from weave_fusion.modules.ss2d import no_decay_parameters

SPARED = "weave_spares_decay"  # In a model's `yaml`: its saved optimizer has the groups that `_spare` makes.


@cache
def patch_ultralytics() -> None:
    from ultralytics.engine.trainer import BaseTrainer
    from ultralytics.nn.tasks import BaseModel

    _wrap(BaseModel, "load", _load)
    _wrap(BaseTrainer, "build_optimizer", _build_optimizer)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _is_swapped(network: Any) -> bool:
    layers = getattr(network, "model", None)
    return isinstance(layers, nn.Sequential) and any(isinstance(module, FittedNeck) for module in layers.modules())


def _load(original: Callable[..., Any], network: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
    """Weights are matched by layer number, which a swap changes for the head. So the source's head is renumbered."""
    source = (weights.get("ema") or weights["model"]) if isinstance(weights, dict) else weights
    if (_is_swapped(network) or _is_swapped(source)) and isinstance(getattr(source, "model", None), nn.Sequential):
        *body, head = source.model
        head_number = len(network.model) - 1
        layers = OrderedDict((str(number), layer) for number, layer in enumerate(body[:head_number]))
        layers[str(head_number)] = head
        weights = copy(source)
        weights._modules = {**source._modules, "model": nn.Sequential(layers)}
    return original(network, weights, *args, **kwargs)


def _build_optimizer(original: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = original(trainer, model, *args, **kwargs)
    for network in filter(_is_swapped, model.modules()):
        # A run that is resumed needs the groups that it began with.
        if not trainer.resume or network.yaml.get(SPARED):
            network.yaml = {**network.yaml, SPARED: True}
            _spare(optimizer.param_groups, {network.get_parameter(name) for name in no_decay_parameters(network)})
    return optimizer


def _spare(groups: list[dict[str, Any]], spared: set[nn.Parameter]) -> None:
    """Moves them from the groups that decay to the norm layers' group. Of two, the first has a raised rate."""
    *_, norms = (group for group in groups if group["param_group"] == "bn")
    for group in groups:
        if group["param_group"] in ("weight", "muon"):
            norms["params"] += [weight for weight in group["params"] if weight in spared]
            group["params"] = [weight for weight in group["params"] if weight not in spared]
