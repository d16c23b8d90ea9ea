"""effdet's EfficientDet: one WMF at each node of its BiFPN, ahead of the node's convolution."""

from typing import Any

import torch
from effdet import unwrap_bench
from effdet.efficientdet import BiFpn, FpnCombine
from torch import Tensor, nn

from weave_fusion.hosts.common import placed_like
from weave_fusion.hosts.gated import Gate
from weave_fusion.modules.node import FusionNode
from weave_fusion.modules.wmf2 import WMF2


class WeaveCombine(nn.Module):
    """The paper's node: WMF on the node's own level and its neighbour. A third input, the skip, is dropped."""

    def __init__(self, host: FpnCombine, weave: FusionNode) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({offset: host.resample[offset] for offset in list(host.resample)[-2:]})
        self.weave = weave

    def resampled(self, x: list[Tensor]) -> list[Tensor]:
        return [resample(x[int(offset)]) for offset, resample in self.resample.items()]

    def forward(self, x: list[Tensor]) -> Tensor:
        return self.weave(*self.resampled(x))


class GatedCombine(WeaveCombine):
    """The host's weighted sum, under its own state-dict keys, plus the gated WMF of its last two inputs."""

    def __init__(self, host: FpnCombine, weave: FusionNode, gate: Gate) -> None:
        super().__init__(host, weave)
        self.resample = host.resample
        self.edge_weights = host.edge_weights
        self.weight_method = host.weight_method
        self.gate = gate

    def weighted(self, inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Each input's share of the sum, rounded as effdet rounds it."""
        if self.weight_method == "sum":
            return inputs
        weights = self.edge_weights.to(dtype)
        if self.weight_method == "attn":
            weights = weights.softmax(0)
            return [level * weights[i] for i, level in enumerate(inputs)]
        weights = weights.relu()
        total = weights.sum() + 1e-4
        return [level * weights[i] / total for i, level in enumerate(inputs)]

    def forward(self, x: list[Tensor]) -> Tensor:
        inputs = self.resampled(x)
        first, *others = self.weighted(inputs, x[0].dtype)
        return self.gate(sum(others, first), self.weave(*inputs[-2:]))

    def plain(self) -> FpnCombine:
        host = FpnCombine([], 0, (), None, weight_method=self.weight_method)
        host.resample, host.edge_weights, host.training = self.resample, self.edge_weights, self.training
        host.inputs_offsets = [int(offset) for offset in self.resample]
        return host


def swap(model: nn.Module, gated: bool, **options: Any) -> None:
    detector = unwrap_bench(model)
    fpn = getattr(detector, "fpn", None)
    if not isinstance(fpn, BiFpn):
        raise TypeError(f"This {type(model).__name__} has no effdet BiFpn at fpn. Pass an EfficientDet or its bench.")
    if options.keys() & {"neck", "num_layers"}:
        raise ValueError(
            "EfficientDet keeps its own topology: instead of neck and num_layers, "
            "set fpn_name and fpn_cell_repeats in its config."
        )
    width = detector.config.fpn_channels
    nodes = [node for cell in fpn.cell for node in cell.fnode if len(node.combine.resample) > 1]
    # All are built before the first is attached, so that an error leaves the model as it was.
    weaves = [placed_like(FusionNode(width, **options), node) for node in nodes]
    for node, weave in zip(nodes, weaves, strict=True):
        if gated:
            node.combine = GatedCombine(node.combine, weave, placed_like(Gate(width), node))
        else:
            node.combine = WeaveCombine(node.combine, weave)
            if isinstance(weave.fusion, WMF2):
                node.after_combine = nn.Identity().train(node.training)  # It has the convolution itself.
            elif hasattr(node.after_combine, "act"):
                del node.after_combine.act  # The paper moves this activation to WMF's inputs.
        node.combine.training = node.combine.resample.training = node.training


def remove(model: nn.Module) -> None:
    for node in list(model.modules()):
        if isinstance(combine := getattr(node, "combine", None), GatedCombine):
            node.combine = combine.plain()
