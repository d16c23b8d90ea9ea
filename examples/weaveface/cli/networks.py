"""The commands that convert or describe a network."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from typer import Argument, Option

from weaveface.cli.options import (
    Backbone,
    Divisor,
    Fusion,
    Head,
    Layers,
    Neck,
    Scans,
    Weights,
    Width,
    settings_from,
)
from weaveface.errors import InputError
from weaveface.files import write_new
from weaveface.settings import (
    PAPER_SIZE,
    Config,
    require_range,
)


def export(output: Annotated[Path, Argument(help="The .onnx file to create.")], weights: Weights = None) -> None:
    """Write an ONNX model for any image size, after checking it in onnxruntime."""
    from weaveface.export import export_onnx
    from weaveface.weights import load

    console = Console(stderr=True, highlight=False)
    with console.status("Exporting"):
        error = export_onnx(load(weights), output, console.print)
    print(f"Wrote {output}. At three other sizes, onnxruntime agrees with PyTorch within {error:.1e}.")


def summary(
    context: typer.Context,
    weights: Annotated[str | None, Option(help="Describe this included model, or this file's, instead.")] = None,
    size: Annotated[tuple[int, int], Option(metavar="WIDTH HEIGHT", help="The image's size.")] = PAPER_SIZE,
    backbone: Backbone = Config.backbone,
    neck: Neck = Config.neck,
    fusion: Fusion = Config.fusion,
    width: Width = Config.width,
    layers: Layers = Config.layers,
    divisor: Divisor = Config.divisor,
    scans: Scans = Config.scans,
    head: Head = Config.head,
) -> None:
    """Show parameters and multiply-accumulates per stage, beside the paper's totals."""
    from weaveface.model.network import WeaveFace
    from weaveface.summary import paper_cost, stage_costs
    from weaveface.weights import load

    config = settings_from(Config, context.params)
    if weights is not None and config != Config():
        raise InputError("--weights decides the model: leave out the other model options")
    network = WeaveFace(config) if weights is None else load(weights)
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


def reach(
    paths: Annotated[list[Path], Argument(help="Images, or folders to search.", readable=False)],
    weights: Weights = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Write the curves.")] = None,
    most: Annotated[int, Option(help="Use at most this many of the images, evenly spaced.")] = 16,
) -> None:
    """Measure how many tokens each scan remembers at 640x480, beside untrained scans."""
    import numpy as np
    import torch
    from PIL import ImageOps

    from weaveface import plots
    from weaveface.detect import find_images
    from weaveface.images import read_image
    from weaveface.reach import SHARES, mean_reach, measure_reach, reach_panel, untrained_reaches
    from weaveface.weights import load

    require_range("most", most, 1, 1000)
    if plot:
        plots.require_new_plot(plot)
    found, problems = find_images(paths)
    if problems:
        raise InputError(problems[0])
    chosen = list(found)[:: -(-len(found) // most)]
    images = [torch.from_numpy(np.array(ImageOps.fit(read_image(path), PAPER_SIZE))) for path in chosen]
    network = load(weights)
    scans = measure_reach(network, images)
    groups = {"all scans": scans} | untrained_reaches(network, images)
    means = {name: mean_reach(group.values()) for name, group in groups.items()}
    titles = ("tokens a row", "own token", *(f"{share:.0%} within" for share in SHARES))
    table = Table(Column("scan", no_wrap=True), *(Column(title, justify="right") for title in titles))
    for name, each in (scans | means).items():
        distances = (f"{each.within(share):,}" for share in SHARES)
        table.add_row(name, str(each.row or ""), f"{each.own:.0%}", *distances)
    Console().print(table)
    if plot:
        write_new(plot, plots.plot([reach_panel(means), reach_panel(scans)], plot.suffix))
