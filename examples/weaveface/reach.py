"""How far the scans remember: the size of an output token's gradient, by the distance of the input token."""

from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from weave_fusion import SS2D
from weaveface.errors import InputError
from weaveface.model.network import WeaveFace
from weaveface.model.pixels import Normalize
from weaveface.plots import Panel

PROBES = 16  # output tokens, per scan and image
SHARES = (0.5, 0.9, 0.99)


class Reach(NamedTuple):
    """`own` is a token's share of the influence on its own output. Of the rest, `beyond[d]` is over `d` tokens away."""

    own: float
    beyond: np.ndarray
    row: int | None = None  # tokens in a row of the scan's map

    @classmethod
    def of(cls, influence: np.ndarray, row: int) -> "Reach":
        from_here_on = influence[::-1].cumsum()[::-1] + np.finfo(float).tiny
        return cls(float(influence[0] / from_here_on[0]), from_here_on[1:] / from_here_on[1], row)

    def within(self, share: float) -> int:
        """The distance, in tokens, that holds `share` of the other tokens' influence."""
        return int((self.beyond > 1 - share).sum())


def influence_by_distance(scan: SS2D, x: Tensor, generator: torch.Generator) -> Tensor:
    """Between the depthwise convolution and the norm, so that only the scan itself moves anything. `x` is one map."""
    ends: list[Tensor] = []
    with (
        torch.enable_grad(),
        scan.conv.register_forward_hook(lambda _, __, out: ends.append(out)),
        scan.out_norm.register_forward_pre_hook(lambda _, given: ends.append(given[0])),
    ):
        scan(x.detach().requires_grad_())
        source, scanned = ends[0], ends[1][0].flatten(1)
        channels, tokens = scanned.shape
        total = torch.zeros(tokens, dtype=torch.float64)
        for token in torch.randint(tokens, (PROBES,), generator=generator):
            direction = torch.randn(channels, generator=generator)
            (gradient,) = torch.autograd.grad(scanned[:, token], source, direction, retain_graph=True)
            total.index_add_(0, (torch.arange(tokens) - token).abs(), gradient[0].double().norm(dim=0).flatten())
    return total


@torch.no_grad()
def measure_reach(network: WeaveFace, images: Iterable[Tensor]) -> dict[str, Reach]:
    """For each scan, over uint8 RGB `[H, W, 3]` images of one size."""
    network = deepcopy(network).cpu().eval()
    scans = {name: module for name, module in network.neck.named_modules() if isinstance(module, SS2D)}
    if not scans:
        raise InputError(f"a network with {network.config.fusion} fusion has no scans of the paper's kind")
    maps: dict[str, Tensor] = {}

    def remember(name: str, _: nn.Module, given: tuple[Tensor]) -> None:
        maps.setdefault(name, given[0])

    for name, scan in scans.items():
        scan.register_forward_pre_hook(partial(remember, name))
    totals, generator = dict.fromkeys(scans, torch.zeros(())), torch.Generator().manual_seed(0)
    for rgb in images:
        maps.clear()
        network(Normalize()(rgb[None]))
        for name, scan in scans.items():
            totals[name] = totals[name] + influence_by_distance(scan, maps[name], generator)
    return {name.split(".fusion")[0]: Reach.of(total.numpy(), maps[name].shape[3]) for name, total in totals.items()}


def untrained_reaches(network: WeaveFace, images: list[Tensor]) -> dict[str, dict[str, Reach]]:
    """The same architecture at both kinds of initial values."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        fresh = {init: WeaveFace(replace(network.config, init=init)) for init in ("paper", "mamba")}
    return {f"untrained, {init}": measure_reach(each, images) for init, each in fresh.items()}


def mean_reach(reaches: Collection[Reach]) -> Reach:
    longest = max(len(reach.beyond) for reach in reaches)
    curves = [np.pad(reach.beyond, (0, longest - len(reach.beyond))) for reach in reaches]
    return Reach(fmean(reach.own for reach in reaches), np.mean(curves, axis=0))


def reach_panel(reaches: Mapping[str, Reach]) -> Panel:
    lines = {name: (1 + np.arange(len(reach.beyond)), reach.beyond) for name, reach in reaches.items()}
    return Panel("distance in tokens", "share of other tokens' influence from this far on", lines, log_x=True)
