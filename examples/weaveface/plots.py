"""Line charts as image files."""

from collections.abc import Mapping
from io import BytesIO
from typing import NamedTuple

from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from weaveface.errors import InputError


class Panel(NamedTuple):
    x_label: str
    y_label: str
    lines: Mapping[str, tuple[ArrayLike, ArrayLike]]
    unit_square: bool = False


def plot(panels: list[Panel], suffix: str = ".png") -> bytes:
    """The panels side by side, in the file format that `suffix` names."""
    if suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"a plot's file name must end in .png, .svg or .pdf, not {suffix!r}")
    figure = Figure(figsize=(5.5 * len(panels), 4.5), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for label, (x, y) in panel.lines.items():
            axes.plot(x, y, label=label, marker="" if panel.unit_square else ".", markersize=4)
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
        if panel.unit_square:
            axes.set(xlim=(0, 1), ylim=(0, 1.01))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left" if panel.unit_square else "best")
    content = BytesIO()
    figure.savefig(content, format=suffix[1:].lower(), dpi=110)
    return content.getvalue()
