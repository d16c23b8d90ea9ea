"""The modules work channels-last, where weaving is cheap, and answer in the memory format that they were given."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.ops.weave import is_channels_last

Device = torch.device | str | None


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def in_format_of(given: Tensor, x: Tensor) -> Tensor:
    return channels_last(x) if is_channels_last(given) else x.contiguous()


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a `[batch, channels, height, width]` map."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if x.dtype == torch.float32:  # The scan's output is, whatever the module's precision.
            weight, bias = weight.float(), bias.float()
        return F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, weight, bias, self.eps).permute(0, 3, 1, 2)
