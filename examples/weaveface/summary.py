"""Parameters and multiply-accumulates per stage."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from weave_fusion import DCNv3
from weaveface.model.network import WeaveFace
from weaveface.settings import Config, require_range


class Cost(NamedTuple):
    parameters: int
    macs: int


_PAPER = {
    Config(): Cost(344_000, 1_159_000_000),
    Config(divisor=1): Cost(509_000, 1_963_000_000),
    Config(divisor=4): Cost(292_000, 870_000_000),
    Config(scans=1): Cost(323_000, 991_000_000),
    Config(scans=4): Cost(386_000, 1_496_000_000),
    Config(backbone="mobilenetv1_025"): Cost(566_000, 1_231_000_000),
}


def paper_cost(config: Config) -> Cost | None:
    """The totals that the paper gives for this variant at 640x480, to its three decimals."""
    return _PAPER.get(replace(config, init="paper"))


@torch.no_grad()
def stage_costs(network: WeaveFace, width: int, height: int) -> dict[str, Cost]:
    """Counts convolutions, matrix products, scans, and nine per value that DCNv3 samples. Norms are left out."""
    for side in (width, height):
        require_range("the size", side, 1, 16384)
    network = deepcopy(network).to("meta")
    sampling: Counter[str] = Counter()

    def count_sampling(_: nn.Module, inputs: tuple[Tensor]) -> None:
        sampling[name] += DCNv3.points * inputs[0].numel()

    for module in network.modules():
        if isinstance(module, DCNv3):
            module.register_forward_pre_hook(count_sampling)
    maps = torch.zeros(1, 3, height, width, device="meta")
    costs = {}
    for name, stage in network.eval().named_children():
        with FlopCounterMode(display=False) as counter:
            maps = stage(maps)
        parameters = sum(parameter.numel() for parameter in stage.parameters())
        costs[name] = Cost(parameters, counter.get_total_flops() // 2 + sampling[name])
    return costs
