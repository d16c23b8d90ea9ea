"""A gated neck on the maps that one module of any model returns or reads."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from weave_fusion.hosts.common import host_file, host_of, placed_like
from weave_fusion.hosts.gated import GatedNeck
from weave_fusion.hosts.splice import require_spliceable, splice
from weave_fusion.modules.node import FusionNode


def require_no_neck(model: nn.Module) -> None:
    if any(isinstance(module, FusionNode) for module in model.modules()):
        raise ValueError(
            "This model already has a WMF neck: use it as it is. For other options, swap a fresh copy of the original."
        )


def attach_neck[M: nn.Module](
    model: M,
    channels: Sequence[int],
    *,
    after: str | None = None,
    before: str | None = None,
    skip: int = 0,
    **options: Any,
) -> M:
    """Puts a `GatedNeck` on the pyramid that one module of any model returns or reads, in place, and returns the model.

    The maps are `[batch, channels, height, width]`, finest first, in any nesting of lists, tuples and dicts. Whatever
    else is there passes as it is. The model keeps its outputs and its state-dict keys; the new ones are under
    `<module>.weave`.

    Args:
        model: Any module.
        channels: The width of each map that the neck takes.
        after: The name, as in `model.named_modules()`, of the module that returns the maps.
        before: Instead, the name of the module that takes them as arguments.
        skip: How many maps come ahead of those that the neck takes.
        **options: Those of `GatedNeck`.

    Example:
        >>> import torch
        >>> from weave_fusion import TimmFeatures
        >>> backbone, images = TimmFeatures("resnet18").eval(), torch.rand(1, 3, 64, 64)
        >>> plain = backbone(images)
        >>> torch.equal(attach_neck(backbone, [128, 256, 512], after="body")(images)[0], plain[0])
        True
    """
    name = after if before is None else before
    if not isinstance(name, str) or None not in (after, before):
        raise TypeError("Name one module: after='...' if it returns the pyramid, or before='...' if it reads it.")
    modules = dict(model.named_modules(remove_duplicate=False))
    if name not in modules:
        raise ValueError(f"This {type(model).__name__} has no module {name!r}: see model.named_modules().")
    if skip < 0:
        raise ValueError(f"skip must be at least 0, not {skip}")
    require_no_neck(model)
    module = modules[name]
    require_spliceable(name, module)
    neck = placed_like(GatedNeck(channels, **options), module if list(module.parameters()) else model)
    arguments = {"channels": list(channels), "skip": skip, **options}
    _tell_owner(model, name, "after" if before is None else "before", arguments)
    splice(module, neck, before=before is not None, skip=skip)
    return model


def _tell_owner(model: nn.Module, name: str, side: str, arguments: dict[str, Any]) -> None:
    """A host that rebuilds its model from a description would lose a neck that is not in it."""
    parts = name.split(".")
    for depth in range(len(parts) + 1):
        owner = model.get_submodule(".".join(parts[:depth]))
        host = host_of(owner)
        if host == "ultralytics" and hasattr(owner, "yaml"):
            raise TypeError("Ultralytics' trainer would rebuild this model without an attached neck: use swap_neck.")
        if host is not None and hasattr(owner, "save_pretrained") and hasattr(host_file(host), "remember"):
            return host_file(host).remember(owner, {side: ".".join(parts[depth:]), **arguments})


def attach_to_coarsest(
    model: nn.Module,
    gated: bool,
    widths: Sequence[int],
    skip: int = 0,
    /,
    levels: int | None = None,
    width: int = 64,
    **options: Any,
) -> None:
    """`swap` for a host that only names its pyramid. By default the neck has the paper's three levels and width."""
    name, available = type(model).__name__, len(widths) - skip
    if not gated:
        raise ValueError(f"{name} has no neck that WMF could replace on its own: use mode='gated'.")
    if available < 2:
        raise TypeError(f"This {name} has no pyramid: WMF fuses two or more maps, and its backbone gives {available}.")
    levels = min(3, available) if levels is None else levels
    if not 2 <= levels <= available:
        raise ValueError(f"levels must be 2 to {available} for this {name}, not {levels}")
    attach_neck(model, widths[-levels:], skip=len(widths) - levels, width=width, **options)
