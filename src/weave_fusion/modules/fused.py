"""The one place that decides whether a kernel may stand in for a module's layers, and says why not."""

import inspect
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from weave_fusion.ops import backends
from weave_fusion.ops.checks import is_autocasting
from weave_fusion.ops.tracing import is_exported

_PARTS = ("_layer_by_layer", "_scan", "scan_inputs", "_context", "_sample_inputs", "_project_back")  # Of our modules.
_METHODS = ("forward", "_conv_forward", *_PARTS)
_FUNCTIONS = (
    "avg_pool2d", "batch_norm", "conv2d", "gelu", "grid_sample", "interpolate", "layer_norm", "linear", "max_pool2d",
    "pad", "relu", "silu", "softplus",
)  # fmt: skip


def _originals(owner: Any, names: Collection[str]) -> list[tuple[str, Any]]:
    """The functions as their authors wrote them. One that has been patched already becomes None."""

    def if_original(function: Any) -> Any:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        return (
            function
            if inspect.isbuiltin(function) or home.startswith(("torch.nn.", "torch._jit", "weave_fusion."))
            else None
        )

    return [(name, if_original(getattr(owner, name))) for name in names if hasattr(owner, name)]


_ORIGINAL_FUNCTIONS = _originals(F, _FUNCTIONS)


def _attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, without the microsecond that `nn.Module` takes to find a parameter."""
    if name in (own := module.__dict__):
        return own[name]
    if name in (parameters := own["_parameters"]):
        return parameters[name]
    return own["_buffers"][name] if name in own["_buffers"] else getattr(module, name)


def _why_patched(module: nn.Module, originals: list[tuple[str, Any]]) -> str | None:
    for name, original in originals:
        if getattr(type(module), name) is not original or name in module.__dict__:
            return f"has its {name} replaced"
    return None


class Plain:
    """A layer as the kernels know it: of exactly this class, with these attributes, neither watched nor patched.

    The setting `order` lists its children.
    """

    def __init__(self, kind: type[nn.Module], **settings: Any) -> None:
        self.kind, self.settings, self._originals = kind, list(settings.items()), _originals(kind, _METHODS)

    def why_not(self, layer: Any) -> str | None:
        if type(layer) is not self.kind:
            return f"is a {type(layer).__name__}, not a {self.kind.__name__}"
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
            return "has a hook"
        for name, wanted in self.settings:
            found = list(layer._modules) if name == "order" else _attribute(layer, name)
            if found is not None if wanted is None else found != wanted:
                return f"has another {name}"
        return _why_patched(layer, self._originals)


def plain_conv(size: int, **settings: Any) -> Plain:
    same = {"padding": (size // 2, size // 2), "stride": (1, 1), "dilation": (1, 1), "padding_mode": "zeros"}
    return Plain(nn.Conv2d, **same, **settings)


class Wiring:
    """The layers that an operator stands in for, parents first, and the path of each tensor that it reads."""

    def __init__(self, layers: Mapping[str, Plain], **paths: str) -> None:
        self._layers = [(path, *path.rpartition(".")[::2], plain) for path, plain in layers.items()]
        self._tensors = [(name, *path.rpartition(".")[::2]) for name, path in paths.items()]
        self.paths = paths

    def read(self, module: nn.Module) -> dict[str, Any] | str:
        """The tensors by name, or why the layers are not what the kernels compute."""
        layers: dict[str, Any] = {"": module}
        for path, parent, name, plain in self._layers:
            layers[path] = layer = layers[parent]._modules.get(name)
            if problem := plain.why_not(layer):
                return f"{path} {problem}"
        tensors = {}
        for name, owner, leaf in self._tensors:
            tensors[name] = x = _attribute(layers[owner], leaf)
            if type(x) is not nn.Parameter and type(x) is not Tensor:
                return f"{self.paths[name]} is {'missing' if x is None else f'a {type(x).__name__}'}"
        return tensors

    def run(self, module: nn.Module, tensors: Mapping[str, Tensor], *inputs: Tensor) -> Tensor:
        """The module's layers on these tensors."""
        named = {path: tensors[name] for name, path in self.paths.items()}
        return torch.func.functional_call(use_fast_path(module, False), named, inputs)


class _Explanations(threading.local):
    def __init__(self) -> None:
        self.found: dict[nn.Module, str] | None = None


_explanations = _Explanations()


class Fusable(nn.Module):
    """A module with a definition, `_layer_by_layer`, and a faster way to it, `_fused`."""

    fast_path = True
    _definition: ClassVar[list[tuple[str, Any]]]

    def __init_subclass__(cls) -> None:
        if Fusable in cls.__bases__:
            cls._definition = _originals(cls, _PARTS)

    def _layer_by_layer(self, *maps: Any) -> Tensor:
        raise NotImplementedError

    def _fused(self, backend: str, *maps: Any) -> Tensor | str:
        """The output, or why only the layers will do."""
        raise NotImplementedError

    def _run(self, *maps: Tensor) -> Tensor:
        found: Tensor | str | None = self._why_layers(*maps)
        if found is None:
            backend = backends.backend_for(maps[0])
            found = self._fused(backend, *maps) if backend in ("cpu", "triton") else f"the back end is {backend!r}"
        if _explanations.found is not None:
            _explanations.found[self] = f"layers: {found}" if isinstance(found, str) else "fused"
        return self._layer_by_layer(*maps) if isinstance(found, str) else found

    def _why_layers(self, *maps: Tensor) -> str | None:
        """The reasons that hold for every kind of module."""
        if not self.fast_path:
            return "its fast path is off"
        if is_exported():
            return "it is being exported"
        if problem := backends.why_no_operators():
            return problem
        for x in maps:
            if (type(x) is not Tensor and type(x) is not nn.Parameter) or x.ndim != 4 or x.numel() == 0:
                return "its input is not a plain batch of maps"
        if (
            hooks._global_forward_hooks
            or hooks._global_forward_pre_hooks
            or hooks._global_backward_hooks
            or hooks._global_backward_pre_hooks
        ):
            return "there is a hook on all modules"
        for name, original in _ORIGINAL_FUNCTIONS:
            if getattr(F, name) is not original:
                return f"torch.nn.functional.{name} is replaced"
        problem = _why_patched(self, self._definition)
        return problem and f"it {problem}"


def blank[M: nn.Module](kind: Callable[..., M], *sizes: Any) -> M:
    """A module without weights, for `Wiring.run`. Under `torch.func` no parameter could be made."""
    with torch._C._DisableFuncTorch():
        return kind(*sizes, device="meta")


def output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Of a convolution or a linear layer."""
    if is_autocasting(x):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype:
        raise ValueError(f"the maps are {x.dtype}, but the weights are {weight.dtype}")
    return x.dtype


def use_fast_path[M: nn.Module](model: M, enabled: bool = True) -> M:
    """Switches every module in `model` that has fused kernels between those and its layers, and returns the model.

    The layers still run their scan on the back end that `use_backend` chooses.

    >>> from weave_fusion import WMF
    >>> explain(use_fast_path(WMF(8), False), *torch.ones(2, 1, 8, 2, 3))
    {'': 'layers: its fast path is off'}
    """
    for module in model.modules():
        if isinstance(module, Fusable):
            module.fast_path = enabled
    return model


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> dict[str, str]:
    """Calls `model`, and says by name for each module with fused kernels that ran: "fused", or "layers: " and why.

    The model's running statistics stay as they are.

    >>> from weave_fusion import WMF
    >>> wmf = WMF(8)
    >>> _ = wmf.mix.register_forward_hook(lambda *call: None)
    >>> explain(wmf, *torch.ones(2, 1, 8, 2, 3))
    {'': 'layers: mix has a hook'}
    """
    found: dict[nn.Module, str] = {}
    previous, _explanations.found = _explanations.found, found
    try:
        torch.func.functional_call(model, {name: x.clone() for name, x in model.named_buffers()}, inputs, keywords)
    finally:
        _explanations.found = previous
    return {name: found[module] for name, module in model.named_modules() if module in found}
