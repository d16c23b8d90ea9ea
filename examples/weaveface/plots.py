"""Line charts as image files."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from weaveface.errors import InputError
from weaveface.files import refuse_existing


class Panel(NamedTuple):
    x_label: str
    y_label: str
    lines: Mapping[str, tuple[ArrayLike, ArrayLike]]
    unit_square: bool = False
    log_x: bool = False


def require_new_plot(path: Path) -> None:
    """For checking before the work that the plot shows."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"a plot's file name must end in .png, .svg or .pdf, not {path.suffix!r}")
    refuse_existing(path)


def plot(panels: list[Panel], suffix: str = ".png") -> bytes:
    """The panels side by side, in the file format that `suffix` names."""
    figure = Figure(figsize=(5.5 * len(panels), 4.5), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        marker = "" if panel.unit_square or panel.log_x else "."
        for index, (label, (x, y)) in enumerate(panel.lines.items()):
            # There are ten colours.
            axes.plot(x, y, "-" if index < 10 else "--", label=label, marker=marker, markersize=4)
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label, xscale="log" if panel.log_x else "linear")
        if panel.unit_square:
            axes.set(xlim=(0, 1), ylim=(0, 1.01))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left" if panel.unit_square else "best", fontsize="small")
    content = BytesIO()
    figure.savefig(content, format=suffix[1:].lower(), dpi=110)
    return content.getvalue()
