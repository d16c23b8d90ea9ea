"""One safetensors file with all that evaluating or resuming needs. Nothing in it is pickled."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from torch import Tensor

from weaveface.storage import FileFormat

from . import InputError
from .model import Architecture

FORMAT = FileFormat("weave_fusion.efficientdet", "version", 1)


@dataclass
class Checkpoint:
    """`groups` maps "model", "average" and "optimizer.<state>" to tensors, each under its name in the detector."""

    architecture: Architecture
    recipe: dict[str, Any]
    epoch: int
    groups: dict[str, dict[str, Tensor]]

    def save(self, path: Path) -> None:
        tensors = {f"{group}/{name}": x for group, members in self.groups.items() for name, x in members.items()}
        header = {"architecture": asdict(self.architecture), "recipe": self.recipe, "epoch": self.epoch}
        FORMAT.write(path, tensors, header)

    @classmethod
    def load(cls, path: Path) -> Self:
        groups: dict[str, dict[str, Tensor]] = {}
        try:
            tensors, header = FORMAT.read(path)
            for key, x in tensors.items():
                group, name = key.split("/")
                groups.setdefault(group, {})[name] = x
            return cls(Architecture(**header["architecture"]), header["recipe"], header["epoch"], groups)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"cannot read {path} as a checkpoint of this example: {error}") from error
