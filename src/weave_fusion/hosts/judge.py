"""Whether a gated neck does anything: its share of each level, and the model without it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion.hosts.common import host_of
from weave_fusion.hosts.gated import Gate, GatedNeck, gates_of
from weave_fusion.hosts.ultralytics import is_yolo_object


@contextmanager
def closed_gates(model: nn.Module) -> Iterator[None]:
    """Sets the model's gates to zero for a while, so that your own validation gives its score without WMF.

    They come back on leaving, also after an error. A copy or a file that is made inside keeps its gates at zero.

    Example:
        >>> neck, levels = GatedNeck([8, 8]), [torch.randn(2, 8, 4, 4), torch.randn(2, 8, 2, 2)]
        >>> _ = nn.init.ones_(neck.gates[0].weight)
        >>> with closed_gates(neck):
        ...     torch.equal(neck(levels)[0], levels[0])
        True
    """
    weights = {gate: gate.weight.detach().clone() for gate in gates_of(model)}
    _set_gates(model, {gate: torch.zeros_like(weight) for gate, weight in weights.items()})
    try:
        yield
    finally:
        _set_gates(model, weights)


@torch.inference_mode()  # A validation may have moved the weights in this mode, and then only it can write them.
def _set_gates(model: nn.Module, weights: dict[Gate, Tensor]) -> None:
    for gate, weight in weights.items():
        gate.weight.copy_(weight)
    for yolo in filter(is_yolo_object, model.modules()):
        vars(yolo)["predictor"] = None  # It holds a copy of the model.


def wmf_share(model: nn.Module, /, *inputs: Any, **keywords: Any) -> list[float]:
    """How much of each pyramid level comes from the gated neck, finest first, on one batch.

    A share is `|level - level with closed gates| / |level|` in the L2 norm: 0 means that the neck changes nothing.
    The model runs twice, in evaluation mode, and is left as it was.

    Args:
        model: A model with a gated neck.
        *inputs, **keywords: What you call the model with. For a `YOLO` object, a batch of images as a tensor.

    Example:
        >>> wmf_share(GatedNeck([8, 8]), [torch.randn(2, 8, 4, 4), torch.randn(2, 8, 2, 2)])
        [0.0, 0.0]
    """
    network = model.get_submodule("model") if is_yolo_object(model) else model
    with closed_gates(network):
        plain = _levels(network, inputs, keywords)
    if not plain:
        raise ValueError(f"This {type(model).__name__} did not run its gated neck on these inputs.")
    woven = _levels(network, inputs, keywords)
    return [
        0.0 if torch.equal(level, before) else ((level - before).norm() / level.norm()).item()
        for level, before in zip(woven, plain, strict=True)
    ]


@torch.no_grad()
def _levels(model: nn.Module, inputs: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
    levels: list[Tensor] = []

    def record(_: nn.Module, __: object, output: Sequence[Tensor]) -> None:
        levels.extend(level.to(torch.float32, copy=True) for level in output)

    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            # EfficientDet has a gate at each node, and its BiFPN returns what they add up to.
            if isinstance(module, GatedNeck) or (host_of(module) == "effdet" and hasattr(module, "cell")):
                undo.enter_context(module.register_forward_hook(record))
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # A compiled graph would skip the new hooks.
        model(*inputs, **keywords)
    return levels
