"""CBAM (Woo et al., ECCV 2018) around a residual connection."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from weave_kernels.layers import is_plain, is_plain_batch_norm, is_plain_conv, is_plain_linear
from weaveface.kernels import GATE_SIZE, GROUP_WIDTH, AttentionWeights
from weaveface.kernels.operators import attend, kernels_for
from weaveface.model.layers import conv_norm


class ResidualCBAM(nn.Module):
    """ReLU(x + CBAM(x)), where CBAM gates the channels and then the positions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 16, 1)
        self.channel_gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
        self.spatial_gate = conv_norm(2, 1, GATE_SIZE, momentum=0.01)

    def forward(self, x: Tensor) -> Tensor:
        # With the channels last in shape too, the reductions' gradients come in the layout that the rest has.
        x = x.permute(0, 2, 3, 1)
        if not torch.is_grad_enabled() and kernels_for(x) == "cpu" and (weights := self._plain_weights()):
            return attend(x, weights, cast(nn.BatchNorm2d, self.spatial_gate[1]).eps).permute(0, 3, 1, 2)
        pooled = torch.stack([x.mean((1, 2)), x.amax((1, 2))])
        gated = x * self.channel_gate(pooled).sum(0).sigmoid()[:, None, None]
        spatial = self.spatial_gate(torch.stack([gated.amax(3), gated.mean(3)], dim=1)).sigmoid()
        return torch.addcmul(x, gated, spatial[:, 0, :, :, None]).relu_().permute(0, 3, 1, 2)

    def _plain_weights(self) -> AttentionWeights | None:
        """None where only the layers will do."""
        gates: Any = (self.channel_gate, self.spatial_gate)
        if not all(is_plain(gate, nn.Sequential) for gate in gates) or [len(gate) for gate in gates] != [3, 2]:
            return None
        (first, activation, second), (conv, norm) = gates
        if not (
            is_plain_linear(first)
            and is_plain(activation, nn.ReLU)
            and is_plain_linear(second)
            and first.in_features % GROUP_WIDTH == 0
            and is_plain_conv(conv, GATE_SIZE, has_bias=False)
            and is_plain_batch_norm(norm)
            and not norm.training
        ):
            return None
        learned = (first.weight, first.bias, second.weight, second.bias, conv.weight, norm.weight, norm.bias)
        return AttentionWeights(*learned, norm.running_mean, norm.running_var)
