"""The commands that find faces and score them."""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from weaveface.cli.errors import explain
from weaveface.cli.options import (
    Weights,
)
from weaveface.errors import InputError
from weaveface.files import write_new
from weaveface.settings import (
    BENCHMARK_THRESHOLD,
    DEFAULT_THRESHOLD,
    require_range,
)


@contextmanager
def _nothing_to_collect() -> Iterator[None]:
    """For imports. Searching their objects for garbage, now and at exit, takes a third of the time for one photo."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def detect(
    paths: Annotated[list[Path], Argument(help="Images, or folders to search.", readable=False)],
    weights: Weights = None,
    as_json: Annotated[bool, Option("--json", help="Print the faces as JSON.")] = False,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Write each image with its faces drawn.")] = None,
    wider: Annotated[Path | None, Option(metavar="DIR", help="Write WIDER FACE's files, at threshold 0.02.")] = None,
    multi_scale: Annotated[bool, Option("--multi-scale", help="The paper's test: four sizes, also mirrored.")] = False,
    threshold: Annotated[float, Option(help="Faces must score over this.")] = DEFAULT_THRESHOLD,
    close_ups: Annotated[bool, Option(help="Also search reduced copies of a large image. Off with --wider.")] = True,
    max_megapixels: Annotated[float | None, Option(help="Reduce larger images to this, to save time.")] = None,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")] = None,
) -> None:
    """Find faces. The exit code is 1 if any image could not be done."""
    with _nothing_to_collect():
        from weaveface.detect import as_record, find_images, plan_wider_files, write_drawing, write_wider_file
        from weaveface.detector import Detector

    require_range("threshold", threshold, 0, 1)
    images, problems = find_images(paths)
    wider_files = plan_wider_files(list(images), wider) if wider else {}
    detector = Detector(
        weights,
        min(threshold, BENCHMARK_THRESHOLD) if wider else threshold,
        multi_scale,
        max_megapixels,
        device,
        close_ups and not wider,
    )
    for folder in filter(None, (draw, wider)):
        folder.mkdir(parents=True, exist_ok=True)
    for problem in problems:
        explain(problem)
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
                explain(error)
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


def evaluate(
    predictions: Annotated[Path, Argument(help="A folder of WIDER FACE files, or one list of detections.")],
    ground_truth: Annotated[Path, Argument(help="WIDER FACE's folder, AFW's or PASCAL's .mat, or a label file.")],
    subset: Annotated[bool, Option("--subset", help="Count only the images that have predictions.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Write the precision-recall curves.")] = None,
) -> None:
    """Score detections by the protocol of WIDER FACE, AFW or PASCAL Faces."""
    from weaveface import evaluation

    if plot:
        from weaveface import plots

        plots.require_new_plot(plot)
    score = evaluation.evaluate(predictions, ground_truth, subset)
    print(f"{score.images:,} images" + (f", {score.unnamed:,} of them not in the list" if score.unnamed else ""))
    for level, curve in score.curves.items():
        print(f"{level:<6}  AP {curve.ap:6.2f}  ({curve.faces:,} faces)")
    for level, curve in score.curves.items():
        if best := curve.best_f1:
            point = f"precision {best.precision:.2f}, recall {best.recall:.2f}"
            print(f"{level:<6}  best F1 at score {best.score:.2f}: {point}")
    if plot:
        lines = {
            f"{level}: AP {curve.ap:.2f}": (curve.recall, curve.precision) for level, curve in score.curves.items()
        }
        write_new(plot, plots.plot([plots.Panel("recall", "precision", lines, unit_square=True)], plot.suffix))
