"""Whether kernels may stand in for a layer."""

from typing import Any

import torch
from torch import nn

_IS_OLD = torch.__version__ < "2.14"  # In 2.11, `is_exporting()` is also true under `torch.compile`.


def is_exported() -> bool:
    """An exported model holds standard operators only."""
    return torch.jit.is_tracing() or (torch.compiler._is_exporting_flag if _IS_OLD else torch.compiler.is_exporting())


def is_plain(module: nn.Module, kind: type) -> bool:
    """Neither replaced (SyncBatchNorm, quantisation, LoRA) nor watched, so that nobody misses its `forward`."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) is kind and not hooked and "forward" not in module.__dict__


def is_plain_conv(conv: Any, size: int, has_bias: bool, is_depthwise: bool = False) -> bool:
    return (
        is_plain(conv, nn.Conv2d)
        and (conv.kernel_size, conv.padding, conv.stride, conv.dilation)
        == ((size, size), (size // 2,) * 2, (1, 1), (1, 1))
        and (conv.groups, conv.padding_mode) == (conv.in_channels if is_depthwise else 1, "zeros")
        and (conv.bias is not None) == has_bias
    )


def is_plain_linear(linear: Any, has_bias: bool = True) -> bool:
    return is_plain(linear, nn.Linear) and (linear.bias is not None) == has_bias


def is_plain_batch_norm(norm: Any) -> bool:
    return is_plain(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats and norm.momentum is not None
