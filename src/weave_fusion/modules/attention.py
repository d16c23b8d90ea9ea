"""CBAM (Woo et al., ECCV 2018) around a residual connection."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion.modules.fused import Fusable, Plain, Wiring, blank, output_dtype, plain_conv
from weave_fusion.modules.layout import Device
from weave_fusion.ops.context import GATE_SIZE, AttendInputs, AttentionWeights, attend, why_unfit

_WIRING = Wiring(
    {
        "channel_gate": Plain(nn.Sequential, order=["0", "1", "2"]),
        "channel_gate.0": Plain(nn.Linear),
        "channel_gate.1": Plain(nn.ReLU),
        "channel_gate.2": Plain(nn.Linear),
        "spatial_gate": Plain(nn.Sequential, order=["conv", "norm"]),
        "spatial_gate.conv": plain_conv(GATE_SIZE, bias=None),
        "spatial_gate.norm": Plain(nn.BatchNorm2d, training=False),
    },
    first="channel_gate.0.weight",
    first_bias="channel_gate.0.bias",
    second="channel_gate.2.weight",
    second_bias="channel_gate.2.bias",
    conv="spatial_gate.conv.weight",
    norm_gain="spatial_gate.norm.weight",
    norm_shift="spatial_gate.norm.bias",
    mean="spatial_gate.norm.running_mean",
    variance="spatial_gate.norm.running_var",
)


class ResidualCBAM(Fusable):
    """ReLU(x + CBAM(x)) on `[batch, channels, height, width]`. CBAM gates the channels and then the positions.

    >>> ResidualCBAM(16)(torch.randn(2, 16, 5, 7)).shape
    torch.Size([2, 16, 5, 7])
    """

    def __init__(self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        hidden = max(channels // 16, 1)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.channel_gate = nn.Sequential(
            nn.Linear(channels, hidden, **factory), nn.ReLU(), nn.Linear(hidden, channels, **factory)
        )
        conv = nn.Conv2d(2, 1, GATE_SIZE, padding=GATE_SIZE // 2, bias=False, **factory)
        self.spatial_gate: Any = nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(1, momentum=0.01, **factory)))

    def forward(self, x: Tensor) -> Tensor:
        # With the channels last in shape too, the reductions' gradients come in the layout that the rest has.
        return self._run(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def _layer_by_layer(self, x: Tensor) -> Tensor:
        pooled = torch.stack([x.mean((1, 2)), x.amax((1, 2))])
        gated = x * self.channel_gate(pooled).sum(0).sigmoid()[:, None, None]
        spatial = self.spatial_gate(torch.stack([gated.amax(3), gated.mean(3)], dim=1)).sigmoid()
        return torch.addcmul(x, gated, spatial[:, 0, :, :, None]).relu_()

    def _fused(self, backend: str, x: Tensor) -> Tensor | str:
        if backend != "cpu" or torch.is_grad_enabled():
            return "its kernels are for the CPU, without gradients"
        if isinstance(found := _WIRING.read(self), str):
            return found
        inputs = AttendInputs(x, AttentionWeights(**found), self.spatial_gate.norm.eps)
        return why_unfit(inputs) or attend(inputs).to(torch.promote_types(x.dtype, output_dtype(x, found["first"])))


def _define_attend(inputs: AttendInputs) -> tuple[Tensor]:
    layer = blank(ResidualCBAM, inputs.sizes.channels).eval()
    layer.spatial_gate.norm.eps = inputs.epsilon
    return (_WIRING.run(layer, inputs.weights._asdict(), inputs.x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1),)


attend.definitions["portable"] = _define_attend
