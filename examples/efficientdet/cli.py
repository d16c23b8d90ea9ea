"""The `train` and `evaluate` commands."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from accelerate import Accelerator
from typer import Argument, Option

from . import InputError
from .checkpoint import Checkpoint
from .coco import read_labels
from .evaluation import coco_results, detect, draw, score
from .model import Architecture, Wmf
from .training import Optimizer, Recipe, Trainer

CHECKPOINT = "last.safetensors"

app = typer.Typer(help="EfficientDet-D0, with and without WMF, on COCO-format data.", add_completion=False)

Data = Annotated[Path, Argument(help="A COCO annotation file, or a folder that holds one.", exists=True)]
Images = Annotated[Path | None, Option(help="The images' folder, if it is not beside the annotations.", exists=True)]
Limit = Annotated[int | None, Option(min=1, help="Use only the first images of DATA.")]
Workers = Annotated[int, Option(min=0, help="Image-loading processes for each process that runs the model.")]


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"


@contextmanager
def _session(precision: Precision = Precision.FP32) -> Iterator[Accelerator]:
    """Joins torchrun's other processes, if there are any, and turns a fault in the input into one line."""
    mixed = "no" if precision == Precision.FP32 else precision.value
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision=mixed)
    try:
        yield accelerator
    except (InputError, OSError) as error:
        # From a loader's worker, the message arrives as the last line of a traceback.
        typer.echo(f"error: {str(error).strip().rpartition('InputError: ')[2]}", err=True)
        raise typer.Exit(1) from error
    accelerator.end_training()


def _summary(metrics: dict[str, float | None]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in metrics.items() if value is not None)


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help=f"The folder for {CHECKPOINT} and log.jsonl.")],
    images: Images = None,
    limit: Limit = None,
    val: Annotated[Path | None, Option(help="Validation data, given like DATA.", exists=True)] = None,
    val_images: Images = None,
    val_every: Annotated[int, Option(min=1, help="Epochs between validations. The last epoch has one too.")] = 10,
    wmf: Annotated[Wmf, Option(help="The mode of swap_neck, or none for the plain BiFPN.")] = Wmf.REPLACE,
    fusion: Annotated[Literal["weave", "weave2"], Option(help="The node: the paper's WMF, or WMF2.")] = "weave",
    pretrained: Annotated[bool, Option(help="Start from timm's ImageNet backbone, downloaded once.")] = True,
    image_size: Annotated[int, Option(min=128, max=4096, help="A multiple of 128.")] = 512,
    epochs: Annotated[int, Option(min=1)] = 100,
    batch_size: Annotated[int, Option(min=1, help="Images per step, over all processes.")] = 16,
    optimizer: Annotated[Optimizer, Option(help="AdamW, or SGD with momentum 0.9.")] = Optimizer.ADAMW,
    lr: Annotated[float, Option(min=0, help="The peak learning rate.")] = 2e-3,
    weight_decay: Annotated[float, Option(min=0)] = 4e-5,
    scales: Annotated[tuple[float, float], Option(help="The least and most random zoom.")] = (0.5, 1.5),
    precision: Precision = Precision.FP32,
    workers: Workers = 2,
    seed: Annotated[int, Option(min=0, max=2**32 - 1)] = 0,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, with the same options.")] = False,
) -> None:
    """Train a detector. Start it with torchrun to use several GPUs or machines."""
    with _session(precision) as accelerator:
        if (out / CHECKPOINT).exists() and not resume:
            raise InputError(f"{out} already holds a run: add --resume to continue it, or choose another --out")
        if not 0 < scales[0] <= scales[1] <= 8:
            raise InputError(f"--scales needs 0 < least <= most <= 8, got {scales[0]} and {scales[1]}")
        saved = Checkpoint.load(out / CHECKPOINT) if resume else None
        labels = read_labels(data, images, limit)
        architecture = Architecture(list(labels.category_ids), wmf.value, image_size, fusion)
        validation = read_labels(val, val_images) if val else None
        if validation:
            validation.require_known(architecture.classes)
        recipe = Recipe(len(labels.photos), epochs, batch_size, optimizer.value, lr, weight_decay, *scales, seed)
        trainer = Trainer(labels, architecture, recipe, accelerator, pretrained and not resume, workers)
        if saved:
            trainer.resume(saved)
        out.mkdir(parents=True, exist_ok=True)
        accelerator.print(
            f"{recipe.images:,} images, {len(architecture.classes)} classes, "
            f"{sum(weight.numel() for weight in trainer.detector.parameters()):,} parameters, "
            f"{accelerator.num_processes} x {accelerator.device.type}, {trainer.epoch} of {epochs} epochs done"
        )
        for loss in trainer.epochs(out / CHECKPOINT):
            report: dict[str, float | None] = {"loss": loss}
            if validation and (trainer.epoch % val_every == 0 or trainer.epoch == epochs):
                per_process = batch_size // accelerator.num_processes
                found = detect(
                    trainer.average.module, architecture, validation.photos, accelerator, per_process, workers
                )
                # Every process scores: one that waited for a slow scorer could time out.
                report |= score(validation, found)
            if accelerator.is_main_process:
                print(f"epoch {trainer.epoch}/{epochs}  {_summary(report)}", flush=True)
                with (out / "log.jsonl").open("a") as log:
                    print(json.dumps({"epoch": trainer.epoch, **report}), file=log)


@app.command()
def evaluate(
    checkpoint: Annotated[Path, Argument(help="A checkpoint, or the --out folder of a run.", exists=True)],
    data: Data,
    images: Images = None,
    limit: Limit = None,
    out: Annotated[Path | None, Option(help="A new folder for the metrics, detections and pictures.")] = None,
    pictures: Annotated[int, Option(min=0, help="How many images to draw the detections on, in --out.")] = 16,
    threshold: Annotated[float, Option(min=0, max=1, help="The lowest score that is drawn.")] = 0.3,
    batch_size: Annotated[int, Option(min=1, help="Images at a time in each process.")] = 8,
    workers: Workers = 2,
) -> None:
    """Print COCO metrics, and draw detections."""
    with _session() as accelerator:
        if out and out.exists() and any(out.iterdir()):
            raise InputError(f"{out} is not empty: choose a new --out")
        saved = Checkpoint.load(checkpoint / CHECKPOINT if checkpoint.is_dir() else checkpoint)
        labels = read_labels(data, images, limit)
        labels.require_known(saved.architecture.classes)
        detector = saved.architecture.build()
        detector.load_state_dict(saved.groups["average"])
        found = detect(detector, saved.architecture, labels.photos, accelerator, batch_size, workers)
        if not accelerator.is_main_process:
            return
        metrics = score(labels, found)
        print(_summary(metrics))
        if out:
            out.mkdir(parents=True, exist_ok=True)
            (out / "metrics.json").write_text(json.dumps(metrics))
            (out / "detections.json").write_text(json.dumps(coco_results(labels, found)))
            for index, photo in enumerate(labels.photos[:pictures]):
                draw(photo, found[index], threshold, out / f"{index:03}-{photo.path.stem}.jpg")
