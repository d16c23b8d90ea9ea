"""What defines a network and a training run. Free of torch, so that the command starts quickly."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from weaveface.errors import InputError

PAPER_SIZE = (640, 480)
DEFAULT_THRESHOLD = 0.5  # The model card has the precision and recall behind it.
BENCHMARK_THRESHOLD = 0.02
BENCHMARK_FACES = 750  # The most that one of its files holds.


class RecipeKind(NamedTuple):
    defaults: dict[str, Any]  # Where it differs from those of `Recipe`.
    grids: tuple[int, ...] = ()  # If its samples are grids of crops: the tiles a side, in turn.
    can_decay_scans: bool = True
    varied: bool = False  # Its tiles are also turned, covered and blurred, and some show images without faces.


RECIPES = {
    "paper": RecipeKind({}),
    # Small tiles are dense in faces; large ones hold large faces.
    "quick": RecipeKind(
        {"epochs": 40, "batch_size": 4, "size": 480, "lr": 6e-3, "weight_decay": 0.04, "decay_scans": False},
        grids=(1, 2, 3, 4),
        can_decay_scans=False,
    ),
    "long": RecipeKind(
        {"epochs": 100, "batch_size": 16, "size": 768, "lr": 6e-3, "weight_decay": 0.05, "decay_scans": False},
        grids=(1, 2, 3, 4, 2, 3, 4, 4),
        can_decay_scans=False,
        varied=True,
    ),
    "tune": RecipeKind(
        {"epochs": 10, "batch_size": 4, "size": 576, "lr": 1e-4, "weight_decay": 0.0, "decay_scans": False},
        grids=(1, 2, 3, 4),
        can_decay_scans=False,
        varied=True,
    ),
}


def _kind_of(name: str) -> RecipeKind:
    if name not in RECIPES:
        raise InputError(f"unknown recipe {name!r}: choose from {', '.join(RECIPES)}")
    return RECIPES[name]


def require_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{name} must be {bounds}, not {value}")


@dataclass(frozen=True)
class Config:
    """The architecture. The defaults are the paper's; `neck` to `init` are arguments of `weave_fusion`'s necks."""

    backbone: str = "eresnet"
    neck: str = "bifpn"
    fusion: str = "weave"
    width: int = 64
    layers: int | None = None
    divisor: int = 2
    scans: int = 2
    init: str = "paper"
    head: str = "paper"  # or "light": one separable convolution in place of CBAM, CCPM and the shuffle block
    landmarks: bool = True  # False if it was never trained on any

    def __post_init__(self) -> None:
        if self.layers is None:
            object.__setattr__(self, "layers", 3 if self.neck == "bifpn" else 1)
        require_range("layers", self.layers or 0, 1, 32)
        require_range("width", self.width, 64, 1024)
        if self.head not in ("paper", "light"):
            raise InputError(f"the head must be paper or light, not {self.head!r}")
        if self.width % 64:
            raise InputError(f"width must be a multiple of 64, not {self.width}")


# What `weaveface ablate` compares: the paper's network first, then one change each.
VARIANTS = {
    "wmf": Config(),
    "sum": Config(fusion="sum"),
    "mamba-init": Config(init="mamba"),
    "one-scan": Config(scans=1),
}


@dataclass(frozen=True)
class Recipe:
    """Everything besides the data and the architecture that decides a run's result. The defaults are the paper's."""

    epochs: int = 450
    minutes: float | None = None  # a time budget, in place of `epochs`
    batch_size: int = 32  # over all processes
    size: int = 640
    lr: float = 1e-3
    weight_decay: float = 0.01
    decay_scans: bool = True  # False spares `weave_fusion.no_decay_parameters`, as Mamba does
    crop_scales: tuple[float, ...] = (0.3, 0.45, 0.6, 0.8, 1.0)
    pretrained: bool = False
    seed: int = 0
    name: str = "paper"  # decides the samples, the loss, the optimiser and its schedule

    def __post_init__(self) -> None:
        kind = _kind_of(self.name)
        if self.size % (multiple := math.lcm(*kind.grids)):
            raise InputError(
                f"the {self.name} recipe's size must be a multiple of {multiple}, for its tiles, not {self.size}"
            )
        if self.decay_scans and not kind.can_decay_scans:
            raise InputError(f"the {self.name} recipe decays only its matrices, so it cannot decay the scans")
        require_range("epochs", self.epochs, 1)
        require_range("batch size", self.batch_size, 1, 65536)
        require_range("size", self.size, 64, 4096)
        require_range("lr", self.lr, 1e-9, 1)
        require_range("weight decay", self.weight_decay, 0, 1)
        require_range("seed", self.seed, 0, 2**32 - 1)
        if self.minutes is not None:
            require_range("minutes", self.minutes, 0.001)
        for scale in self.crop_scales:
            require_range("a crop scale", scale, 0.01, 1)

    @classmethod
    def named(cls, name: str, **changes: Any) -> "Recipe":
        """The recipe of that name, with the `changes` that are not None."""
        given = {key: value for key, value in changes.items() if value is not None}
        return cls(name=name, **_kind_of(name).defaults | given)


@dataclass(frozen=True)
class Execution:
    """How a run is carried out. These may change when it resumes."""

    cpu: bool = False  # even where there is a GPU
    precision: str | None = None  # by default fp32 on a CPU; bf16 on a GPU that has it, else fp16
    cache: bool = False
    workers: int | None = None
    graphs: bool = True  # Replay the step as a CUDA graph, where the recipe and the run allow it.
    validate_every: int = 10  # epochs
    save_seconds: float = 120

    def __post_init__(self) -> None:
        if self.precision not in (None, "fp32", "bf16", "fp16"):
            raise InputError(f"precision must be fp32, bf16 or fp16, not {self.precision!r}")
        require_range("workers", self.workers or 0, 0, 256)
        require_range("epochs between validations", self.validate_every, 1)
        require_range("seconds between checkpoints", self.save_seconds, 0)
