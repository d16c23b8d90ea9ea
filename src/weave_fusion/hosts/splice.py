"""Runs a neck on what a module returns or reads, and leaves the module its attributes and its state-dict keys.

The module moves to a subclass of its class. A forward hook would be simpler, but `torch.compile` does not look for new
hooks, so after compiling the plain host it would run that graph for this model too.
"""

import inspect
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten


def _woven(module: Any, tree: Any) -> Any:
    path, skip = module.weave_site
    neck = module.get_submodule(path)
    leaves, structure = tree_flatten(tree)
    maps = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()]
    chosen = maps[skip : skip + len(neck.gates)]
    if len(chosen) < len(neck.gates):
        raise ValueError(
            f"The neck on {type(module).__name__} skips {skip} maps and takes {len(neck.gates)}, but the "
            f"lists, tuples and dicts there hold these: {[list(leaves[i].shape) for i in maps]}"
        )
    for index, level in zip(chosen, neck([leaves[i] for i in chosen]), strict=True):
        leaves[index] = level
    return tree_unflatten(leaves, structure)


@cache
def _spliced_class(base: Any, before: bool) -> type:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not before:
            return _woven(self, base.forward(self, *args, **kwargs))
        args, kwargs = _woven(self, (args, kwargs))
        return base.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (base, before), self.__getstate__()

    # Hosts pick arguments by the signature. With `functools.wraps`, `torch.jit.script` would compile the plain source.
    vars(forward)["__signature__"] = inspect.signature(base.forward)
    return type(base.__name__, (base,), {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__})


def blank(base: type, before: bool) -> Any:
    """Pickles name this function, since they cannot name the subclass. It must not move."""
    return object.__new__(_spliced_class(base, before))


def require_spliceable(name: str, module: nn.Module) -> None:
    if hasattr(module, "weave"):
        raise ValueError(f"The module {name!r} already has an attribute 'weave', which is where the neck would go.")
    if type(module).forward is nn.Module.forward:
        raise ValueError(
            f"The module {name!r} has no forward, so a neck on it would never run: name one that is called."
        )
    if "forward" in vars(module):
        raise ValueError(f"The module {name!r} has had its forward replaced, as by a device_map: add the neck first.")


def splice(module: Any, neck: nn.Module, *, before: bool = False, skip: int = 0) -> None:
    base: Any = type(module)
    if issubclass(base, nn.Sequential | nn.ModuleDict | nn.ModuleList):
        # These call each child in turn, so the neck goes inside one that does nothing.
        module.weave, module.weave_site = nn.Identity().train(module.training), ("weave.neck", skip)
        module.weave.neck = neck
    else:
        module.weave, module.weave_site = neck, ("weave", skip)
    module.__class__ = _spliced_class(base, before)


def unsplice(model: nn.Module) -> None:
    spliced: list[Any] = [module for module in model.modules() if "weave_site" in vars(module)]
    for module in spliced:
        module.__class__ = type(module).__base__
        del module.weave_site, module.weave
