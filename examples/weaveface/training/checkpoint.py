"""A run's checkpoint: a weights file that also holds the optimiser's state, by parameter name, and the run's own."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weaveface.errors import InputError
from weaveface.model.network import WeaveFace
from weaveface.settings import Config, Recipe
from weaveface.storage import OptimizerState, optimizer_state
from weaveface.weights import read_file, reading, write_file

# Their fingerprint. An upgrade replaced that file, and the runs that began with it must still resume.
FIRST_INCLUDED_WEIGHTS = "9c5def0c76f8f74e"


@dataclass
class RunState:
    """How far a run has come. The schedule and every random draw follow from these and the recipe."""

    data: str  # the labels' fingerprint
    start: str = "random"  # or the fingerprint of the weights that it began with
    step: int = 0
    seconds: float = 0.0
    scaler: dict[str, Any] = field(default_factory=dict)  # float16's loss scale
    losses: list[dict[str, float]] = field(default_factory=list)
    validations: list[dict[str, float]] = field(default_factory=list)


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]
    moments: OptimizerState
    state: RunState


def save_checkpoint(
    path: Path, network: WeaveFace, optimizer: torch.optim.Optimizer, recipe: Recipe, state: RunState
) -> None:
    moments = {
        f"optimizer/{name}/{kind}": value
        for name, values in optimizer_state(optimizer, network).items()
        for kind, value in values.items()
    }
    write_file(path, network, moments, {"recipe": asdict(recipe), "run": asdict(state)})


def read_checkpoint(path: Path, config: Config, recipe: Recipe, data: str, start: str = RunState.start) -> Checkpoint:
    """Refuses a checkpoint of other settings or labels: going on from it would give neither run's result."""
    network, tensors, header = read_file(path)
    moments: OptimizerState = {}
    with reading(path, "a training checkpoint"):
        for key, value in tensors.items():
            _, name, kind = key.split("/")
            moments.setdefault(name, {})[kind] = value
        state = RunState(**header["run"])
        its_recipe = Recipe(**header["recipe"] | {"crop_scales": tuple(header["recipe"]["crop_scales"])})
    saved = asdict(network.config) | asdict(its_recipe) | {"labels": state.data, "start": state.start}
    asked = asdict(config) | asdict(recipe) | {"labels": data, "start": start}
    del asked["landmarks"]  # It follows from the labels and the start.
    if state.start == FIRST_INCLUDED_WEIGHTS:
        del asked["start"]
    if changes := [f"{key} {saved[key]}, now {value}" for key, value in asked.items() if saved[key] != value]:
        raise InputError(
            f"{path} belongs to another run ({'; '.join(changes)}): repeat its settings, or train into another folder"
        )
    return Checkpoint(network.state_dict(), moments, state)
