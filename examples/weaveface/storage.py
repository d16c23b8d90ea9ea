"""Weights and checkpoints, for both examples: safetensors with a JSON header. Nothing in them is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from weaveface.errors import InputError
from weaveface.files import write_atomically

OptimizerState = dict[str, dict[str, Tensor]]  # By the parameter's name, then by the optimizer's own.


class FileFormat(NamedTuple):
    header_key: str
    version_key: str
    version: int

    def write(self, path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
        metadata = {self.header_key: json.dumps({self.version_key: self.version, **header})}
        write_atomically(path, safetensors.torch.save({name: x.contiguous() for name, x in tensors.items()}, metadata))

    def read(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[self.header_key])
            if (version := header[self.version_key]) > self.version:
                raise InputError(f"format version {version} is newer than this release reads: upgrade weave-fusion")
            return {name: file.get_tensor(name) for name in file.offset_keys()}, header


def optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> OptimizerState:
    return {name: optimizer.state[each] for name, each in model.named_parameters() if optimizer.state.get(each)}


def restore_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, state: OptimizerState) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    ordered = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    numbered = {index: state[name] for index, name in enumerate(ordered) if name in state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})
    # A fused step walks a parameter and its moments by address, so they must share their layout.
    for parameter, moments in optimizer.state.items():
        moments |= {kind: torch.empty_like(parameter).copy_(x) for kind, x in moments.items() if x.ndim}
