"""The options that several commands share."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from weaveface.errors import InputError
from weaveface.settings import (
    RECIPES,
    Config,
    Execution,
    Recipe,
)


def model_option(text: str) -> Any:
    return Option(help=text, rich_help_panel="Model")


def recipe_option(text: str, *names: str, default_of: str | None = None) -> Any:
    shown = default_of and ", ".join(f"{name} {getattr(Recipe.named(name), default_of)}" for name in RECIPES)
    return Option(*names, help=text, rich_help_panel="Recipe", show_default=shown or True)


def execution_option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Execution")


Weights = Annotated[str | None, Option(help="paper (the default), slim, our .safetensors, or the authors' .pth.")]
Backbone = Annotated[str, model_option("eresnet, slim_resnet, mobilenetv1_025, or any timm model with a pyramid.")]
Neck = Annotated[str, model_option("bifpn, fpn or panet.")]
Fusion = Annotated[str, model_option("weave, weave2, sum, sum_ss2d, concat_ss2d or cross_attention.")]
Width = Annotated[int, model_option("Channels of the neck and heads.")]
Layers = Annotated[int | None, model_option("Layers of the neck: by default 3 for bifpn, else 1.")]
Divisor = Annotated[int, model_option("One in this many channels is scanned.")]
Scans = Annotated[int, model_option("Scan directions: 1, 2 or 4.")]
Head = Annotated[str, model_option("paper, or light: without CBAM and deformable context.")]
Images = Annotated[Path | None, Option(help="Their folder: by default 'images' beside the labels.")]
Epochs = Annotated[int | None, recipe_option("The run's length, in samples per image.", default_of="epochs")]
Minutes = Annotated[float | None, recipe_option("A time budget for the whole schedule, in place of epochs.")]
BatchSize = Annotated[int | None, recipe_option("Samples a step, over all processes.", default_of="batch_size")]
Size = Annotated[int | None, recipe_option("The side of a sample.", default_of="size")]
LearningRate = Annotated[float | None, recipe_option("The peak learning rate.", default_of="lr")]
Cpu = Annotated[bool, execution_option("Train on the CPU even if there is a GPU.", "--cpu")]
Precision = Annotated[str | None, execution_option("fp32, bf16 or fp16. By default mixed on a GPU.")]
Cache = Annotated[bool, execution_option("Keep all images decoded on the device.", "--cache")]
Workers = Annotated[int | None, execution_option("Loading processes for each training process.")]


def settings_from[Settings: (Config, Recipe, Execution)](kind: type[Settings], options: Mapping[str, Any]) -> Settings:
    if kind is Recipe and None not in (options["epochs"], options["minutes"]):
        raise InputError("give either --epochs or --minutes")
    make: Any = Recipe.named if kind is Recipe else kind
    return make(**{field.name: options[field.name] for field in fields(kind) if field.name in options})
