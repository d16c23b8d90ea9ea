"""The quick recipe's initial weights, which leave the backbone's maps a direct path to the heads.

Neither a WMF node nor a DCNv3 layer has a residual connection. From the paper's random start, up to twelve nodes
scramble the maps and five layers blur them, and a short run spends much of its time undoing that.
"""

import math

import torch
from torch import nn

from weave_fusion import WMF, DCNv3, ResidualCBAM
from weaveface.model.backbones import Residual
from weaveface.model.network import HEAD_WIDTHS, WeaveFace

FIRST_SCORE = 0.01
SMALL_GAIN = 0.1
CENTRE_LOGIT = 3.0  # gives the middle one of nine points 70% of the weight
OWN_GAIN, NEIGHBOUR_GAIN, SCAN_GAIN, NOISE = 1.5, 0.4, 0.5, 0.02


def _pass_through(wmf: WMF) -> None:
    """The channels that skip the scan carry the signal. The next scan reads their negative, which GELU would lose."""
    scanned = wmf.scan.ss2d.channels
    wmf.scan.ss2d.out_bn.weight.fill_(SMALL_GAIN)
    wmf.mix.get_parameter("bias").zero_()
    own, neighbour = wmf.mix.weight.normal_(0, NOISE)[:, :, 0, 0].chunk(2, dim=1)
    for weight, gain in ((own, OWN_GAIN), (neighbour, NEIGHBOUR_GAIN)):
        weight[scanned:, scanned:].diagonal().add_(gain)
        weight[:scanned, scanned:].diagonal().sub_(0.7 * gain)
    own[scanned:, :scanned].diagonal().add_(SCAN_GAIN)


def _sample_in_place(layer: DCNv3) -> None:
    layer.mask.bias.view(-1, layer.points)[:, layer.points // 2] = CENTRE_LOGIT
    layer.output_proj.weight.copy_(nn.init.orthogonal_(layer.input_proj.weight).T)
    if isinstance(layer.narrow, nn.Linear):
        nn.init.orthogonal_(layer.narrow.weight)


@torch.no_grad()
def start_near_identity(network: WeaveFace) -> None:
    """Changes a new network's weights, and makes every anchor start as likely background."""
    for module in network.modules():
        if isinstance(module, WMF) and module.scan.ss2d.channels < module.channels:
            _pass_through(module)
        elif isinstance(module, DCNv3):
            _sample_in_place(module)
        elif isinstance(module, Residual):
            module.second.get_parameter("norm.weight").fill_(SMALL_GAIN)
        elif isinstance(module, ResidualCBAM):
            module.channel_gate.get_parameter("2.weight").zero_()
            module.spatial_gate.get_parameter("norm.weight").zero_()
    for head in network.heads:
        head.get_parameter("weight").mul_(SMALL_GAIN)
        head.get_parameter("bias").zero_().view(-1, sum(HEAD_WIDTHS))[:, HEAD_WIDTHS[0]] = -math.log(FIRST_SCORE)
