"""Loading state dicts that have the keys of the authors' implementation."""

from collections.abc import Mapping

from torch import Tensor, nn

from weave_fusion.modules.necks import WeaveBiFPN
from weave_fusion.modules.wmf import WMF

_WMF_NAMES = {
    "scan.norm": "norm_full",
    "scan.ss2d.in_proj": "mamba.in_proj.c",
    "scan.ss2d.in_bn": "mamba.in_proj.bn",
    "scan.ss2d.conv": "mamba.conv2d",
    "scan.ss2d.token_weight": "mamba.x_proj_weight",
    "scan.ss2d.dt_weight": "mamba.dt_projs_weight",
    "scan.ss2d.dt_bias": "mamba.dt_projs_bias",
    "scan.ss2d.A_log": "mamba.A_logs",
    "scan.ss2d.skip": "mamba.Ds",
    "scan.ss2d.out_norm": "mamba.out_norm",
    "scan.ss2d.out_proj": "mamba.out_proj.c",
    "scan.ss2d.out_bn": "mamba.out_proj.bn",
    "mix": "in_proj",
}
_STORED_WITH_DIRECTIONS_MERGED = ("A_log", "skip")
_NEVER_USED = "0.p4_down_channel_2."
_FINEST_LEVEL = 3


def _neck_names(neck: WeaveBiFPN) -> dict[str, str]:
    levels = range(_FINEST_LEVEL, _FINEST_LEVEL + len(neck.in_channels))
    projections = {f"projections.{index}": f"0.p{level}_down_channel" for index, level in enumerate(levels)}
    projections["second_projection"] = f"0.p{levels[-1]}_down_channel_2"
    names: dict[str, str] = {}
    for ours, theirs in projections.items():
        names |= {f"{ours}.0": f"{theirs}.0.conv", f"{ours}.1": f"{theirs}.1"}
    passes = (("top_down", levels[:-1], "up", "w1"), ("bottom_up", levels[1:], "down", "w2"))
    for layer in range(len(neck.layers)):
        for nodes, targets, suffix, weights in passes:
            for index, level in enumerate(targets):
                node, fusion = f"layers.{layer}.{nodes}.{index}", f"{layer}.conv{level}_{suffix}"
                names[f"{node}.input_weights"] = f"{layer}.p{level}_{weights}"
                names |= {f"{node}.fusion.{ours}": f"{fusion}.{theirs}" for ours, theirs in _WMF_NAMES.items()}
    return names


def authors_keys(module: nn.Module) -> dict[str, str]:
    """The authors' key for each key of a WMF's or a WeaveBiFPN's state dict."""
    if not isinstance(module, WMF | WeaveBiFPN):
        raise TypeError(f"the authors' keys fit a WMF or a WeaveBiFPN, not a {type(module).__name__}")
    names = _WMF_NAMES if isinstance(module, WMF) else _neck_names(module)
    keys = {}
    for key in module.state_dict():
        owner, _, leaf = key.rpartition(".")
        if key not in names and owner not in names:
            raise ValueError(f"the authors' keys fit WMF nodes only, and have no place for {key!r}")
        keys[key] = names[key] if key in names else f"{names[owner]}.{leaf}"
    return keys


def load_authors_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Loads the authors' weights into a WMF or a WeaveBiFPN. If anything does not fit, says what and loads nothing.

    Keys are relative to the module: `norm_full.weight` for a WMF, `0.conv3_up.norm_full.weight` for a neck.
    A neck's `0.p4_down_channel_2`, which the authors never use, is dropped.
    """
    keys, current = authors_keys(module), module.state_dict()
    converted, misshapen = {}, []
    for ours, theirs in keys.items():
        if theirs in state:
            target = current[ours]
            expected = target.flatten(0, 1).shape if ours.endswith(_STORED_WITH_DIRECTIONS_MERGED) else target.shape
            if state[theirs].shape == expected:
                converted[ours] = state[theirs].reshape(target.shape)
            else:
                misshapen.append(f"{theirs} is {list(state[theirs].shape)}, not {list(expected)}")
    known = set(keys.values())
    droppable = _NEVER_USED if isinstance(module, WeaveBiFPN) else ()
    problems = {
        "missing": sorted(known - state.keys()),
        "left over": sorted(key for key in state if key not in known and not key.startswith(droppable)),
        "wrong shape": misshapen,
    }
    if any(problems.values()):
        report = "".join(f"\n  {kind} ({len(found)}): {'; '.join(found)}" for kind, found in problems.items() if found)
        raise ValueError(f"the state does not fit this {type(module).__name__}:{report}")
    module.load_state_dict(converted)
