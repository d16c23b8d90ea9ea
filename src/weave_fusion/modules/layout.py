"""The modules work channels-last, where weaving is cheap, and answer in the memory format that they were given."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.ops.tracing import is_exported
from weave_fusion.ops.weave import is_channels_last

Device = torch.device | str | None


def channels_last(x: Tensor) -> Tensor:
    """An exported model leaves the layout to its runtime: ExecuTorch's operators refuse a mix."""
    return x if is_exported() else x.contiguous(memory_format=torch.channels_last)


def in_format_of(given: Tensor, x: Tensor) -> Tensor:
    return channels_last(x) if is_channels_last(given) else x.contiguous()


def as_tokens(x: Tensor) -> Tensor:
    """`[batch, pixels, channels]`. Inductor cannot keep a 4-D view of dynamic size for the backward pass on a CPU."""
    return x.flatten(2).transpose(1, 2)


def as_map(tokens: Tensor, like: Tensor) -> Tensor:
    """The inverse of `as_tokens`: a view, except under `torch.compile`, for the same reason."""
    x = tokens.view(like.shape[0], like.shape[2], like.shape[3], tokens.shape[2]).permute(0, 3, 1, 2)
    return x.contiguous() if torch.compiler.is_compiling() else x


def neck_norm(channels: int, **factory: Any) -> nn.BatchNorm2d:
    """BatchNorm with EfficientDet's constants."""
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.01, **factory)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a `[batch, channels, height, width]` map."""

    def forward(self, x: Tensor) -> Tensor:
        # The scan's output is float32, whatever the module's precision.
        weight, bias = (p if p is None or x.dtype != torch.float32 else p.float() for p in (self.weight, self.bias))
        return as_map(F.layer_norm(as_tokens(x), self.normalized_shape, weight, bias, self.eps), x)
