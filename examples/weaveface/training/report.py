"""What a run shows: a progress bar, lines for a log, and its curves."""

import json
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from weaveface.files import write_atomically
from weaveface.plots import Panel, plot
from weaveface.training.checkpoint import RunState

HISTORY, CURVES = "history.json", "curves.png"


def progress_bar(console: Console) -> Progress:
    columns = (BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    return Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)


def describe(row: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.2f}" for name, value in row.items())


def _panel(title: str, rows: list[dict[str, float]]) -> Panel:
    lines: dict[str, tuple[list[float], list[float]]] = {}
    for name in dict.fromkeys(name for row in rows for name in row if name != "epoch"):
        lines[name] = ([row["epoch"] for row in rows if name in row], [row[name] for row in rows if name in row])
    return Panel("epoch", title, lines)


def write_curves(folder: Path, state: RunState) -> None:
    history = {"loss": state.losses, "validation AP": state.validations}
    write_atomically(folder / HISTORY, json.dumps(history).encode())
    if panels := [_panel(title, rows) for title, rows in history.items() if rows]:
        write_atomically(folder / CURVES, plot(panels))
