"""A gated neck on the maps that one module of any model returns or reads.

It runs in a hook, so the module keeps its class, its attributes and its state-dict keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from weave_fusion.hosts.common import M, host_file, host_of, placed_like
from weave_fusion.hosts.gated import GatedNeck
from weave_fusion.modules.node import FusionNode


@dataclass(frozen=True)
class _Hook:
    """Looks its neck up in the module that calls it, which under DataParallel is a replica."""

    path: str = "weave"
    skip: int = 0

    def after(self, module: nn.Module, _: object, output: Any) -> Any:
        return self.woven(module, output)

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.woven(module, (args, kwargs))

    def woven(self, module: nn.Module, tree: Any) -> Any:
        neck: Any = module.get_submodule(self.path)
        leaves, structure = tree_flatten(tree)
        maps = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()]
        chosen = maps[self.skip : self.skip + len(neck.gates)]
        if len(chosen) < len(neck.gates):
            raise ValueError(
                f"The neck on {type(module).__name__} skips {self.skip} maps and takes {len(neck.gates)}, but the "
                f"lists, tuples and dicts there hold these: {[list(leaves[i].shape) for i in maps]}"
            )
        for index, level in zip(chosen, neck([leaves[i] for i in chosen]), strict=True):
            leaves[index] = level
        return tree_unflatten(leaves, structure)


def hook_in(module: Any, neck: nn.Module, *, before: bool = False, skip: int = 0) -> None:
    if isinstance(module, nn.Sequential | nn.ModuleDict | nn.ModuleList):
        # These call each child in turn, so the neck goes inside one that does nothing.
        module.weave, hook = nn.Identity().train(module.training), _Hook("weave.neck", skip)
        module.weave.neck = neck
    else:
        module.weave, hook = neck, _Hook(skip=skip)
    if before:
        module.weave_hook = module.register_forward_pre_hook(hook.before, with_kwargs=True)
    else:
        module.weave_hook = module.register_forward_hook(hook.after)


def detach(model: nn.Module) -> None:
    hooked: list[Any] = [module for module in model.modules() if "weave_hook" in vars(module)]
    for module in hooked:
        module.weave_hook.remove()
        del module.weave_hook, module.weave


def require_no_neck(model: nn.Module) -> None:
    if any(isinstance(module, FusionNode) for module in model.modules()):
        raise ValueError(
            "This model already has a WMF neck: use it as it is. For other options, swap a fresh copy of the original."
        )


def attach_neck(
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
    if hasattr(module, "weave"):
        raise ValueError(f"The module {name!r} already has an attribute 'weave', which is where the neck would go.")
    neck = placed_like(GatedNeck(channels, **options), module if list(module.parameters()) else model)
    arguments = {"channels": list(channels), "skip": skip, **options}
    _tell_owner(model, name, "after" if before is None else "before", arguments)
    hook_in(module, neck, before=before is not None, skip=skip)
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
