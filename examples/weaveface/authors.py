"""Checkpoints of the authors' implementation (github.com/dohun-mat/WeaveMambaFusion)."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from weave_fusion import load_authors_state
from weaveface.model.anchors import SIDES
from weaveface.model.network import WeaveFace
from weaveface.settings import Config

_NECK = "weave_bifpn."
_HEADS = ("BboxHead", "ClassHead", "LandmarkHead")
# Applied in order. The authors count some parts from 1.
_RENAMES = (
    *((rf"^body\.conv{index + 1}\.", f"backbone.stem.{index}.") for index in range(4)),
    *((rf"^body\.encoder\.layer{index + 1}\.", f"backbone.stages.{index}.") for index in range(3)),
    *((rf"^ccpm{index + 1}\.", f"ccpm.{index}.") for index in range(3)),
    *((rf"^ccpm{index + 1}_cs\.", f"shuffle.{index}.") for index in range(3)),
    (r"(stem\.[012]|shortcut)(_layer)?\.0\.", r"\1.conv."),
    (r"(stem\.[012]|shortcut)(_layer)?\.1\.", r"\1.norm."),
    (r"res_layer\.0", "first.conv"),
    (r"res_layer\.1", "first.norm"),
    (r"res_layer\.3", "second.conv"),
    (r"res_layer\.4", "second.norm"),
    (r"^bacbkbone_(\d)_cbam", r"pre_cbam.\1"),
    (r"^weave_bif_cbam_(\d)", r"post_cbam.\1"),
    (r"ChannelGate\.mlp\.1", "channel_gate.0"),
    (r"ChannelGate\.mlp\.3", "channel_gate.2"),
    (r"SpatialGate\.spatial\.conv", "spatial_gate.conv"),
    (r"SpatialGate\.spatial\.bn", "spatial_gate.norm"),
    *((f"res_branch{index}", branch) for index, branch in enumerate(("near", "middle", "far"), 1)),
    (r"dw_conv\.0", "query_conv"),
    (r"dw_conv\.1\.1", "query_norm"),
    (r"\.dcn\.", "."),
    (r"\.proj\.", ".narrow."),
    *(
        (rf"^(shuffle\.\d)\.{1 + 2 * block + layer}\.", rf"\1.{block_name}.{layer_name}.")
        for block, block_name in enumerate(("reduce", "depthwise", "expand"))
        for layer, layer_name in enumerate(("conv", "norm"))
    ),
)


def _read_config(neck: Mapping[str, Tensor]) -> Config:
    width = len(neck["0.conv3_up.norm_full.weight"])
    scans, scanned_width = neck["0.conv3_up.mamba.dt_projs_bias"].shape
    layers = len({key.split(".")[0] for key in neck})
    return Config(width=width, layers=layers, divisor=width // scanned_width, scans=scans)


def from_authors_state(state: Mapping[str, Tensor]) -> WeaveFace:
    """The network that a state dict of the authors' describes. Its shapes tell which variant it is."""
    state = {key.removeprefix("module."): value for key, value in state.items()}
    neck = {key.removeprefix(_NECK): state.pop(key) for key in list(state) if key.startswith(_NECK)}
    network = WeaveFace(_read_config(neck))
    load_authors_state(network.neck, neck)
    ours = network.neck.state_dict(prefix="neck.")
    for level, sides in enumerate(SIDES):
        for kind in ("weight", "bias"):
            per_anchor = [state.pop(f"{head}.{level}.conv1x1.{kind}").unflatten(0, (len(sides), -1)) for head in _HEADS]
            ours[f"heads.{level}.{kind}"] = torch.cat(per_anchor, dim=1).flatten(0, 1)
    for key, value in state.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        ours[key] = value.flatten(1) if ".narrow." in key else value
    network.load_state_dict(dict(ours))
    return network
