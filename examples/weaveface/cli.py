"""The `weaveface` command. Each subcommand imports what it needs, so that none waits for the others' libraries."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from PIL import Image
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from typer import Argument, Option

from weaveface.errors import ExportError, InputError
from weaveface.files import refuse_existing, write_new
from weaveface.settings import (
    BENCHMARK_THRESHOLD,
    DEFAULT_THRESHOLD,
    MAX_MEGAPIXELS,
    PAPER_SIZE,
    Config,
    Execution,
    Recipe,
    require_range,
)

app = typer.Typer(
    help="Find faces with WeaveFace, or train, evaluate and export it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Settings = TypeVar("Settings", Config, Recipe, Execution)


def _model(text: str) -> Any:
    return Option(help=text, rich_help_panel="Model")


def _recipe(text: str) -> Any:
    return Option(help=text, rich_help_panel="Recipe")


def _execution(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Execution")


Weights = Annotated[Path, Option(help="Trained weights: our .safetensors, or a .pth of the authors'.")]
Backbone = Annotated[str, _model("eresnet, mobilenetv1_025, or any timm model with a pyramid.")]
Neck = Annotated[str, _model("bifpn, fpn or panet.")]
Fusion = Annotated[str, _model("weave, sum, sum_ss2d, concat_ss2d or cross_attention.")]
Width = Annotated[int, _model("Channels of the neck and heads.")]
Layers = Annotated[int | None, _model("Layers of the neck: by default 3 for bifpn, else 1.")]
Divisor = Annotated[int, _model("One in this many channels is scanned.")]
Scans = Annotated[int, _model("Scan directions: 1, 2 or 4.")]


def _settings(kind: type[Settings], options: Mapping[str, Any]) -> Settings:
    return kind(**{field.name: options[field.name] for field in fields(kind) if field.name in options})


def _explain(error: Exception | str) -> None:
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"error: {text}", file=sys.stderr)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly on this.
    except (InputError, ExportError, OSError) as error:
        _explain(error)
        raise typer.Exit(1) from None


@app.callback()
def _setup() -> None:
    # Pillow warns from half of the size that it refuses, and such photos are fine here.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    # DDP compares the strides of depthwise gradients even along their axis of length one, which changes nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")


@app.command()
@_plain_errors()
def detect(
    paths: Annotated[list[Path], Argument(help="Images, or folders to search.", readable=False)],
    weights: Weights,
    as_json: Annotated[bool, Option("--json", help="Print the faces as JSON.")] = False,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Write each image with its faces drawn.")] = None,
    wider: Annotated[Path | None, Option(metavar="DIR", help="Write WIDER FACE's files, at threshold 0.02.")] = None,
    multi_scale: Annotated[bool, Option("--multi-scale", help="The paper's test: four sizes, also mirrored.")] = False,
    threshold: Annotated[float, Option(help="Faces must score over this.")] = DEFAULT_THRESHOLD,
    max_megapixels: Annotated[float, Option(help="Larger images are reduced to this.")] = MAX_MEGAPIXELS,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")] = None,
) -> None:
    """Find faces. The exit code is 1 if any image could not be done."""
    from weaveface.detect import as_record, find_images, plan_wider_files, write_drawing, write_wider_file
    from weaveface.detector import Detector

    require_range("threshold", threshold, 0, 1)
    images, problems = find_images(paths)
    wider_files = plan_wider_files(list(images), wider) if wider else {}
    detector = Detector(
        weights, min(threshold, BENCHMARK_THRESHOLD) if wider else threshold, multi_scale, max_megapixels, device
    )
    for folder in filter(None, (draw, wider)):
        folder.mkdir(parents=True, exist_ok=True)
    for problem in problems:
        _explain(problem)
    done = 0
    # On a terminal, the lines of results show the progress already.
    with Progress(
        console=Console(stderr=True), disable=sys.stdout.isatty() or not sys.stderr.isatty(), redirect_stdout=False
    ) as bar:
        for path, result in zip(bar.track(images, description="Detecting"), detector.stream(images), strict=True):
            try:
                if isinstance(result, InputError):
                    raise result
                image, found = result
                faces = found[found.scores > threshold]
                if wider:
                    write_wider_file(wider_files[path], found)
                drawing = write_drawing(draw / images[path], image, faces) if draw else None
            except (InputError, OSError) as error:
                _explain(error)
                continue
            if as_json:
                print(",\n" if done else "[", json.dumps(as_record(path, image, faces, drawing)), sep="", end="")
            else:
                line = f"{path}: {len(faces)} face{'s' * (len(faces) != 1)}{f', drawn in {drawing}' if drawing else ''}"
                print(line.encode(errors="replace").decode())
            done += 1
    if as_json:
        print("]" if done else "[]")
    raise typer.Exit(int(bool(problems) or done < len(images)))


@app.command()
@_plain_errors()
def evaluate(
    predictions: Annotated[Path, Argument(help="A folder of WIDER FACE files, or one list of detections.")],
    ground_truth: Annotated[Path, Argument(help="WIDER FACE's folder, AFW's or PASCAL's .mat, or a label file.")],
    subset: Annotated[bool, Option("--subset", help="Count only the images that have predictions.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Write the precision-recall curves.")] = None,
) -> None:
    """Score detections by the protocol of WIDER FACE, AFW or PASCAL Faces."""
    from weaveface import evaluation

    if plot:
        refuse_existing(plot)
    score = evaluation.evaluate(predictions, ground_truth, subset)
    print(f"{score.images:,} images" + (f", {score.unnamed:,} of them not in the list" if score.unnamed else ""))
    for level, curve in score.curves.items():
        print(f"{level:<6}  AP {curve.ap:6.2f}  ({curve.faces:,} faces)")
    if plot:
        from weaveface import plots

        lines = {
            f"{level}: AP {curve.ap:.2f}": (curve.recall, curve.precision) for level, curve in score.curves.items()
        }
        write_new(plot, plots.plot([plots.Panel("recall", "precision", lines, unit_square=True)], plot.suffix))


@app.command()
@_plain_errors()
def train(
    context: typer.Context,
    labels: Annotated[Path, Argument(help="RetinaFace's label.txt, or WIDER FACE's *_bbx_gt.txt.")],
    images: Annotated[Path | None, Option(help="Their folder: by default 'images' beside the labels.")] = None,
    out: Annotated[Path, Option(help="The run's folder. A checkpoint there is resumed.")] = Path("runs/weaveface"),
    val_images: Annotated[Path | None, Option(help="A folder of validation images.")] = None,
    val_truth: Annotated[Path | None, Option(help="Their ground truth: WIDER FACE's folder, or labels.")] = None,
    backbone: Backbone = Config.backbone,
    neck: Neck = Config.neck,
    fusion: Fusion = Config.fusion,
    width: Width = Config.width,
    layers: Layers = Config.layers,
    divisor: Divisor = Config.divisor,
    scans: Scans = Config.scans,
    init: Annotated[str, _model("The scans' initial values: paper or mamba.")] = Config.init,
    epochs: Annotated[int, _recipe("Passes over the images.")] = Recipe.epochs,
    minutes: Annotated[float | None, _recipe("A time budget for the whole schedule, in place of epochs.")] = None,
    batch_size: Annotated[int, _recipe("Images a step, over all processes.")] = Recipe.batch_size,
    size: Annotated[int, _recipe("Crops are resized to this side.")] = Recipe.size,
    lr: Annotated[float, _recipe("The peak learning rate.")] = Recipe.lr,
    weight_decay: Annotated[float, _recipe("AdamW's weight decay.")] = Recipe.weight_decay,
    decay_scans: Annotated[bool, _recipe("Decay the scans' own parameters too.")] = Recipe.decay_scans,
    pretrained: Annotated[bool, _recipe("Start a timm backbone from its ImageNet weights.")] = Recipe.pretrained,
    seed: Annotated[int, _recipe("Decides the initial weights, order and augmentation.")] = Recipe.seed,
    cpu: Annotated[bool, _execution("Train on the CPU even if there is a GPU.", "--cpu")] = False,
    precision: Annotated[str | None, _execution("fp32, bf16 or fp16. By default mixed on a GPU.")] = None,
    cache: Annotated[bool, _execution("Keep all images decoded on the device.", "--cache")] = False,
    workers: Annotated[int | None, _execution("Loading processes for each training process.")] = None,
    validate_every: Annotated[int, _execution("Epochs between validations.")] = Execution.validate_every,
    save_seconds: Annotated[float, _execution("Seconds between checkpoints.")] = Execution.save_seconds,
) -> None:
    """Train, by default with the paper's recipe. For several GPUs, start it with torchrun -m weaveface train."""
    options = context.params
    config, recipe, execution = _settings(Config, options), _settings(Recipe, options), _settings(Execution, options)
    if minutes is not None and epochs != Recipe.epochs:
        raise InputError("give either --epochs or --minutes")
    if (val_images is None) != (val_truth is None):
        raise InputError("--val-images and --val-truth go together")

    from weaveface.labels import list_problems
    from weaveface.training.dataset import read_examples

    examples, strays = read_examples(labels, images)

    from weaveface.training.loop import Trainer
    from weaveface.training.validation import Validation

    validation = Validation(val_images, val_truth) if val_images and val_truth else None
    trainer = Trainer(examples, out, config, recipe, execution, validation)
    if strays:
        trainer.console.print(f"Left out:\n{list_problems(strays)}")
    trainer.run()


@app.command()
@_plain_errors()
def export(output: Annotated[Path, Argument(help="The .onnx file to create.")], weights: Weights) -> None:
    """Write an ONNX model for any image size, after checking it in onnxruntime."""
    from weaveface.export import export_onnx
    from weaveface.weights import load

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with Console(stderr=True).status("Tracing the network, which takes a few minutes"):
        error = export_onnx(load(weights), output)
    print(f"Wrote {output}. At three other sizes, onnxruntime agrees with PyTorch within {error:.1e}.")


@app.command()
@_plain_errors()
def summary(
    context: typer.Context,
    weights: Annotated[Path | None, Option(help="Describe this file's model instead.")] = None,
    size: Annotated[tuple[int, int], Option(metavar="WIDTH HEIGHT", help="The image's size.")] = PAPER_SIZE,
    backbone: Backbone = Config.backbone,
    neck: Neck = Config.neck,
    fusion: Fusion = Config.fusion,
    width: Width = Config.width,
    layers: Layers = Config.layers,
    divisor: Divisor = Config.divisor,
    scans: Scans = Config.scans,
) -> None:
    """Show parameters and multiply-accumulates per stage, beside the paper's totals."""
    from weaveface.model.network import WeaveFace
    from weaveface.summary import paper_cost, stage_costs
    from weaveface.weights import load

    config = _settings(Config, context.params)
    if weights and config != Config():
        raise InputError("--weights decides the model: leave out the other model options")
    network = load(weights) if weights else WeaveFace(config)
    costs = stage_costs(network, *size)
    table = Table(
        "stage", *(Column(title, justify="right") for title in ("parameters", f"GMACs at {size[0]}x{size[1]}"))
    )
    for stage, cost in costs.items():
        table.add_row(stage, f"{cost.parameters:,}", f"{cost.macs / 1e9:.3f}")
    table.add_section()
    parameters, macs = map(sum, zip(*costs.values(), strict=True))
    table.add_row("total", f"{parameters:,}", f"{macs / 1e9:.3f}")
    if paper := paper_cost(network.config):
        table.add_row(
            "paper", f"{paper.parameters / 1e6:.3f} M", f"{paper.macs / 1e9:.3f}" if size == PAPER_SIZE else ""
        )
    Console().print(table)
