"""What the hosts share: telling whose a model is, building a neck by name, and placing new layers beside the host's."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from weave_fusion.modules.necks import NECKS
from weave_fusion.ops.checks import require_choice

# Each has a file of its name here, with `swap(model, gated, **options)` and, if `unsplice` is too little, `remove`.
HOSTS = ("torchvision", "effdet", "ultralytics", "transformers", "segmentation_models_pytorch")


def host_of(model: object) -> str | None:
    """The package that the model's class, or one of its bases, comes from."""
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    return next((host for host in HOSTS if host in packages), None)


def host_file(host: str) -> ModuleType:
    return import_module(f"weave_fusion.hosts.{host}")


def build_neck(neck: str, in_channels: Sequence[int], out_channels: int, **options: Any) -> nn.Module:
    require_choice("neck", neck, tuple(NECKS))
    return NECKS[neck](in_channels, out_channels, **options)


def placed_like[M: nn.Module](new: M, host: nn.Module) -> M:
    """`new`, on the device and in the dtype and training mode of `host`."""
    weight = next(host.parameters(), None)
    return (new if weight is None else new.to(weight.device, weight.dtype)).train(host.training)
