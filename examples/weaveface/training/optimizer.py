"""AdamW on a one-cycle schedule that is a function of progress, so that steps or a clock can drive it."""

import math

import torch
from torch import nn

from weave_fusion import no_decay_parameters
from weaveface.settings import Recipe

WARM_UP = 0.3


def build_optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.AdamW:
    spared = set() if recipe.decay_scans else set(no_decay_parameters(network))
    groups = [
        {
            "params": [each for name, each in network.named_parameters() if (name in spared) == spare],
            "weight_decay": decay,
        }
        for spare, decay in ((False, recipe.weight_decay), (True, 0.0))
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], recipe.lr, fused=True)


def set_one_cycle(optimizer: torch.optim.Optimizer, peak_lr: float, progress: float) -> None:
    """Sets the rate and momentum that PyTorch's default `OneCycleLR` has at `progress`, from 0 to 1."""
    rising = progress < WARM_UP
    from_peak = 1 - progress / WARM_UP if rising else (progress - WARM_UP) / (1 - WARM_UP)
    height = (1 + math.cos(math.pi * from_peak)) / 2
    floor = peak_lr / 25 if rising else peak_lr / 25e4
    for group in optimizer.param_groups:
        group["lr"] = floor + height * (peak_lr - floor)
        group["betas"] = (0.95 - 0.1 * height, group["betas"][1])
