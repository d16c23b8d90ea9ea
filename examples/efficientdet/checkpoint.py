"""One safetensors file with all that evaluating or resuming needs. Nothing in it is pickled."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import InputError
from .model import Architecture

VERSION = 1
HEADER = "weave_fusion.efficientdet"


@dataclass
class Checkpoint:
    """`groups` maps "model", "average" and "optimizer.<state>" to tensors, each under its name in the detector."""

    architecture: Architecture
    recipe: dict[str, Any]
    epoch: int
    groups: dict[str, dict[str, Tensor]]

    def save(self, path: Path) -> None:
        header = {"version": VERSION, "architecture": asdict(self.architecture), "recipe": self.recipe}
        tensors = {
            f"{group}/{name}": tensor.contiguous()
            for group, members in self.groups.items()
            for name, tensor in members.items()
        }
        # An interrupted write must leave the last checkpoint whole.
        partial = path.with_suffix(".partial")
        save_file(tensors, partial, {HEADER: json.dumps({**header, "epoch": self.epoch})})
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        groups: dict[str, dict[str, Tensor]] = {}
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})[HEADER])
                if header["version"] > VERSION:
                    raise ValueError(f"its format, version {header['version']}, needs a newer release")
                for key in file.offset_keys():
                    group, name = key.split("/")
                    groups.setdefault(group, {})[name] = file.get_tensor(key)
            return cls(Architecture(**header["architecture"]), header["recipe"], header["epoch"], groups)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"cannot read {path} as a checkpoint of this example: {error}") from error
