"""The studies' command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from torch import nn
from torch.utils._pytree import tree_leaves
from typer import Option

from benchmarks.harness import DEFAULT_DEVICE, DOCS, RESULTS, machine, publish, time_side_by_side
from benchmarks.studies import running
from benchmarks.studies.faces import Faces
from benchmarks.studies.lockstep import Budget
from benchmarks.studies.objects import Objects
from benchmarks.studies.report import Results, plot
from benchmarks.studies.study import SHORT, Study
from benchmarks.studies.trained import Host, Trained

STUDIES: dict[str, type[Study]] = {study.name: study for study in (Faces, Objects, Host, Trained)}
Name = Literal["faces", "objects", "host", "trained"]
TIMED_BATCH = 4

app = typer.Typer(help="Which node makes a detector better. docs/claims.md has the results.", add_completion=False)


def _file(name: str) -> Path:
    return RESULTS / f"study-{name}.json"


def _publish(name: str, results: Results) -> None:
    results.write(_file(name))
    if results.milliseconds and results.runs:
        machines = "; and on ".join(dict.fromkeys(run["machine"] for run in results.runs))
        note = f"Trained on {machines}. Timed on {results.timed_on}."
        publish("claims.md", f"study-{name}", "cpu", results.table(STUDIES[name].variants), note)
        timed = {each: found for each in STUDIES if (found := Results.read(_file(each))).milliseconds}
        plot(timed, DOCS / "studies.png")


@app.command()
def train(
    name: Name,
    data: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    out: Annotated[Path, Option(help="Holds a folder of checkpoints for each study.")] = Path("runs/studies"),
    steps: Annotated[int, Option(min=2)] = 3000,
    minutes: Annotated[float | None, Option(min=0.001, help="For each seed, in place of --steps.")] = None,
    seeds: Annotated[int, Option(min=1)] = 3,
    device: str = DEFAULT_DEVICE,
    jobs: Annotated[int, Option(min=1, help="Processes, each of which trains a seed or scores a run.")] = 1,
    workers: Annotated[int, Option(min=0, help="Loading processes for each seed.")] = 2,
    tune: Annotated[bool, Option(help="Score HIT-UAV's validation split, and publish nothing.")] = False,
) -> None:
    """Train and score a study's variants, and rewrite its table and plot. Repeat the command to resume."""
    if tune and name == "faces":
        raise typer.BadParameter("--tune is for HIT-UAV: the faces have only the split that is reported")
    study, results = STUDIES[name](data, out / name, "val" if tune else "test"), Results.read(_file(name))
    budget = Budget(None, 60 * minutes) if minutes else Budget(steps, None)
    groups = [(seed, list(study.variants)) for seed in range(seeds)]
    results.runs = running.run(study, groups, budget, device, jobs, workers)
    if not tune:
        _publish(name, results)


def _step(detector: nn.Module, images: torch.Tensor) -> None:
    detector.zero_grad()
    outputs = [x for x in tree_leaves(detector(images)) if x.requires_grad]
    torch.autograd.backward(outputs, [x.detach() for x in outputs])


@app.command()
def time(names: list[str]) -> None:
    """Time the studies' detectors on the CPU, which needs no data, and rewrite their tables and the plot."""
    for name in names:
        study, results = STUDIES[name](Path(), Path()), Results.read(_file(name))
        variants = [variant for variant in study.variants if not variant.endswith(SHORT)]
        detectors = {each: study.detector(each).to(memory_format=torch.channels_last) for each in variants}  # type: ignore[call-overload]
        images = torch.randn(TIMED_BATCH, 3, *study.timed_size).contiguous(memory_format=torch.channels_last)
        steps = time_side_by_side({each: partial(_step, d, images) for each, d in detectors.items()}, "cpu", 4.0, 6)
        with torch.no_grad():
            calls = time_side_by_side(
                {each: partial(d.eval(), images[:1]) for each, d in detectors.items()}, "cpu", 2.0, 8
            )
        results.timed_on = machine("cpu")
        results.milliseconds = {
            each: {"inference": calls[each].median, "step": steps[each].median} for each in variants
        }
        _publish(name, results)


if __name__ == "__main__":
    app()
