"""`swap_neck`: checks the request, and hands the model to its host's file."""

from importlib import import_module
from typing import Any, Literal

from torch import nn

from weave_fusion.hosts.common import M
from weave_fusion.modules.node import FusionNode

HOSTS = ("torchvision", "effdet", "ultralytics")


def swap_neck(model: M, *, mode: Literal["gated", "replace"] = "gated", **options: Any) -> M:
    """Gives a torchvision, effdet or Ultralytics detector a WMF neck, in place, and returns it.

    Load the host's weights first. Build the optimizer, and wrap in DDP or `torch.compile`, afterwards.
    The model keeps its device, dtype and training mode. After an error it is unchanged.

    Args:
        model: The detector.
        mode: "gated" keeps the host's neck and adds WMF behind gates that start at zero, so the outputs stay as they
            are until you train. "replace" discards the host's fusion for untrained WMF, as in the paper.
        **options: `fusion`, and those of `WMF` (`divisor`, `scans`, ...). For torchvision and Ultralytics, also
            `neck` ("bifpn", "fpn" or "panet") and `num_layers`.
    """
    if mode not in ("gated", "replace"):
        raise ValueError(f"mode must be 'gated' (keeps the host's neck) or 'replace' (discards it), got {mode!r}")
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    host = next((host for host in HOSTS if host in packages), None)
    if host is None or not isinstance(model, nn.Module):
        raise TypeError(
            f"swap_neck takes a detector from {', '.join(HOSTS)}, got {type(model).__name__}. If that wraps one (DDP, "
            "torch.compile, your own module), pass the detector itself, before wrapping it. In any other detector, "
            "call weave_fusion.GatedNeck or weave_fusion.WeaveBiFPN on its list of feature maps."
        )
    if any(isinstance(module, FusionNode) for module in model.modules()):
        raise ValueError(
            "This model already has a WMF neck: use it as it is. For other options, swap a fresh copy of the original."
        )
    import_module(f"weave_fusion.hosts.{host}").swap(model, mode == "gated", **options)
    return model
