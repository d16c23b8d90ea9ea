"""The `weaveface` command. Each subcommand imports what it needs, so that none waits for the others' libraries."""

import warnings
from typing import Annotated

import typer
from PIL import Image

import weaveface
from weaveface.cli.detection import detect, evaluate
from weaveface.cli.errors import plain_errors
from weaveface.cli.networks import export, reach, summary
from weaveface.cli.training import ablate, train

app = typer.Typer(
    help="Find faces with WeaveFace, or train, evaluate and export it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (detect, evaluate, train, ablate, export, summary, reach):
    app.command()(plain_errors()(command))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"weaveface {weaveface.__version__}")
        raise typer.Exit


@app.callback()
def _setup(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    # Pillow warns from half of the size that it refuses, and such photos are fine here.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    # DDP compares the strides of depthwise gradients even along their axis of length one, which changes nothing.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
