"""`swap_neck` and `remove_neck`: they check the request, and hand the model to its host's file."""

from typing import Any, Literal

from torch import nn

from weave_fusion.hosts.attached import require_no_neck
from weave_fusion.hosts.common import HOSTS, host_file, host_of
from weave_fusion.hosts.gated import Gate, gates_of
from weave_fusion.hosts.splice import unsplice


def swap_neck[M: nn.Module](model: M, *, mode: Literal["gated", "replace"] = "gated", **options: Any) -> M:
    """Gives a model a WMF neck, in place, and returns it.

    Load the host's weights first. Build the optimizer, and wrap in DDP or `torch.compile`, afterwards.
    The model keeps its device, dtype and training mode. After an error it is unchanged.

    Args:
        model: A model from torchvision, effdet, Ultralytics, transformers or segmentation-models-pytorch.
        mode: "gated" keeps the host's neck and adds WMF behind gates that start at zero, so the outputs stay as they
            are until you train. "replace" discards the host's fusion for untrained WMF, as in the paper; it is for
            torchvision, effdet and Ultralytics.
        **options: `fusion`, and those of the fusion (`divisor`, ...). Except for effdet, also `neck` ("bifpn",
            "fpn" or "panet"), `num_layers` and, when gated, `width`. For transformers and
            segmentation-models-pytorch, also `levels`.
    """
    if mode not in ("gated", "replace"):
        raise ValueError(f"mode must be 'gated' (keeps the host's neck) or 'replace' (discards it), got {mode!r}")
    host = host_of(model)
    if host is None or not isinstance(model, nn.Module):
        raise TypeError(
            f"swap_neck takes a detector from {', '.join(HOSTS)}, got {type(model).__name__}. If that wraps one (DDP, "
            "torch.compile, your own module), pass the detector itself, before wrapping it. In any other detector, "
            "weave_fusion.attach_neck puts a GatedNeck behind the module that returns its feature maps."
        )
    require_no_neck(model)
    host_file(host).swap(model, mode == "gated", **options)
    return model


def remove_neck[M: nn.Module](model: M) -> M:
    """Undoes a gated `swap_neck` or an `attach_neck`, in place, and returns the model.

    What is left is a plain host that saves and loads without this package. Its weights stay as they are now, so it
    computes what the model did inside `closed_gates`. Build the optimizer, and wrap in DDP, again afterwards.
    """
    gates_of(model)
    for host in {host_of(module) for module in model.modules()}:
        if host is not None and hasattr(file := host_file(host), "remove"):
            file.remove(model)
    unsplice(model)
    if any(isinstance(module, Gate) for module in model.modules()):
        raise ValueError("This model's own code calls its GatedNeck: delete that call, or put nn.Identity() there.")
    return model
