"""Brings a backbone's level to a neck's width."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.fused import Fusable, Plain, Wiring, plain_conv
from weave_fusion.modules.layout import neck_norm

_WIRING = Wiring(
    {"0": plain_conv(1, groups=1), "1": Plain(nn.BatchNorm2d, training=False)},
    matrix="0.weight",
    bias="0.bias",
    gain="1.weight",
    shift="1.bias",
    mean="1.running_mean",
    variance="1.running_var",
)


class Projection(nn.Sequential, Fusable):
    """A 1x1 convolution and BatchNorm. With running statistics, on a CPU, they are one pass over the map."""

    @classmethod
    def between(cls, inputs: int, outputs: int, **factory: Any) -> "Projection":
        return cls(nn.Conv2d(inputs, outputs, 1, **factory), neck_norm(outputs, **factory))

    def _may_fold(self, x: Tensor) -> bool:
        """The cheap tests come first: on a GPU, the host's time is what counts."""
        return isinstance(x, Tensor) and x.is_cpu and len(self) == 2 and not self._why_layers(x)

    def forward(self, x: Tensor) -> Tensor:
        if not self._may_fold(x) or isinstance(found := _WIRING.read(self), str):
            return super().forward(x)
        matrix, bias, gain, shift, mean, variance = found.values()
        scale = gain * (variance + self[1].eps).rsqrt()  # type: ignore[operator]
        folded = matrix.flatten(1) * scale.unsqueeze(1), shift.addcmul(bias - mean, scale)
        return F.linear(x.permute(0, 2, 3, 1), *folded).permute(0, 3, 1, 2)
