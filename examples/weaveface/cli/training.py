"""The commands that train."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from weaveface.cli.options import (
    Backbone,
    BatchSize,
    Cache,
    Cpu,
    Divisor,
    Epochs,
    Fusion,
    Head,
    Images,
    Layers,
    LearningRate,
    Minutes,
    Neck,
    Precision,
    Scans,
    Size,
    Width,
    Workers,
    execution_option,
    model_option,
    recipe_option,
    settings_from,
)
from weaveface.errors import InputError
from weaveface.settings import (
    VARIANTS,
    Config,
    Execution,
    Recipe,
    require_range,
)

if TYPE_CHECKING:
    from weaveface.training.dataset import Example

Labels = Annotated[
    Path, Argument(help="RetinaFace's label.txt, WIDER FACE's *_bbx_gt.txt, a COCO .json, or a folder of YOLO labels.")
]
FaceClass = Annotated[list[str] | None, Option(help="A COCO name or YOLO number that is a face. May be repeated.")]
RECIPE_HELP = "paper; quick, for minutes of a CPU; long, for hours of it, or a GPU; or tune, to adapt trained weights."


def _read_examples(labels: Path, images: Path | None, classes: list[str] | None) -> list["Example"]:
    from weaveface.labels import list_problems
    from weaveface.training.dataset import read_examples

    examples, strays = read_examples(labels, images, classes or ())
    if strays and os.environ.get("RANK", "0") == "0":
        print(f"Left out:\n{list_problems(strays)}", file=sys.stderr)
    return examples


def train(
    context: typer.Context,
    labels: Labels,
    images: Images = None,
    face_class: FaceClass = None,
    out: Annotated[Path, Option(help="The run's folder. A checkpoint there is resumed.")] = Path("runs/weaveface"),
    val_images: Annotated[Path | None, Option(help="A folder of validation images.")] = None,
    val_truth: Annotated[Path | None, Option(help="Their ground truth: WIDER FACE's folder, or labels.")] = None,
    start_from: Annotated[
        str | None,
        Option(metavar="WEIGHTS", help="Begin with these, by file or name, and their architecture."),
    ] = None,
    backbone: Backbone = Config.backbone,
    neck: Neck = Config.neck,
    fusion: Fusion = Config.fusion,
    width: Width = Config.width,
    layers: Layers = Config.layers,
    divisor: Divisor = Config.divisor,
    scans: Scans = Config.scans,
    init: Annotated[str, model_option("The scans' initial values: paper or mamba.")] = Config.init,
    head: Head = Config.head,
    name: Annotated[
        str | None, recipe_option(f"{RECIPE_HELP} By default paper, or tune with --start-from.", "--recipe")
    ] = None,
    epochs: Epochs = None,
    minutes: Minutes = None,
    batch_size: BatchSize = None,
    size: Size = None,
    lr: LearningRate = None,
    weight_decay: Annotated[
        float | None, recipe_option("The decoupled weight decay.", default_of="weight_decay")
    ] = None,
    decay_scans: Annotated[
        bool | None, recipe_option("Decay the scans' own parameters too.", default_of="decay_scans")
    ] = None,
    pretrained: Annotated[bool, recipe_option("Start a timm backbone from its ImageNet weights.")] = Recipe.pretrained,
    seed: Annotated[int, recipe_option("Decides the initial weights, order and augmentation.")] = Recipe.seed,
    cpu: Cpu = False,
    precision: Precision = None,
    cache: Cache = False,
    workers: Workers = None,
    graphs: Annotated[bool, execution_option("Replay each step as a CUDA graph where possible.")] = Execution.graphs,
    validate_every: Annotated[int, execution_option("Epochs between validations.")] = Execution.validate_every,
    save_seconds: Annotated[float, execution_option("Seconds between checkpoints.")] = Execution.save_seconds,
) -> None:
    """Train, by default with the paper's recipe. For several GPUs, start it with torchrun -m weaveface train."""
    options = context.params | {"name": name or ("tune" if start_from else "paper")}
    config, recipe, execution = (
        settings_from(Config, options),
        settings_from(Recipe, options),
        settings_from(Execution, options),
    )
    if start_from and (config != Config() or pretrained):
        raise InputError("--start-from decides the model: leave out --pretrained and the model options")
    if (val_images is None) != (val_truth is None):
        raise InputError("--val-images and --val-truth go together")

    examples = _read_examples(labels, images, face_class)

    from weaveface.training.loop import Trainer
    from weaveface.training.validation import Validation
    from weaveface.weights import locate

    validation = Validation(val_images, val_truth) if val_images and val_truth else None
    Trainer(examples, out, locate(start_from) if start_from else config, recipe, execution, validation).run()


def ablate(
    context: typer.Context,
    labels: Labels,
    val_images: Annotated[Path, Option(help="A folder of validation images.")],
    val_truth: Annotated[Path, Option(help="Their ground truth: WIDER FACE's folder, or labels.")],
    images: Images = None,
    face_class: FaceClass = None,
    out: Annotated[Path, Option(help="The folder of all runs, which are resumed.")] = Path("runs/ablation"),
    variant: Annotated[list[str] | None, Option(help=f"Any of {', '.join(VARIANTS)}. By default all.")] = None,
    seeds: Annotated[int, Option(help="Runs of each variant.")] = 3,
    name: Annotated[str, recipe_option(RECIPE_HELP, "--recipe")] = "quick",
    epochs: Epochs = None,
    minutes: Minutes = None,
    batch_size: BatchSize = None,
    size: Size = None,
    lr: LearningRate = None,
    cpu: Cpu = False,
    precision: Precision = None,
    cache: Cache = False,
    workers: Workers = None,
) -> None:
    """Train the paper's network and its variants on the same budget each, and write a table of their AP."""
    recipe, execution = settings_from(Recipe, context.params), settings_from(Execution, context.params)
    require_range("seeds", seeds, 1, 100)
    if unknown := set(variant or ()) - VARIANTS.keys():
        raise InputError(f"unknown variant {min(unknown)!r}: choose from {', '.join(VARIANTS)}")

    from weaveface.training import ablation
    from weaveface.training.validation import Validation

    examples, validation = _read_examples(labels, images, face_class), Validation(val_images, val_truth)
    print(ablation.ablate(examples, out, variant or list(VARIANTS), seeds, recipe, execution, validation), end="")
