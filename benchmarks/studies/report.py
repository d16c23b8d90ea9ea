"""A study's results as data, and from them its table and its plot. Differences pair the runs of one seed."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

from benchmarks.studies.study import SHORT

Row = dict[str, Any]


def _mean_and_spread(values: Iterable[float], sign: str = "") -> str | None:
    if not (found := list(values)):
        return None
    return f"{fmean(found):{sign}.1f}" + (f" ± {stdev(found):.1f}" if len(found) > 1 else "")


@dataclass
class Results:
    runs: list[Row]
    milliseconds: dict[str, dict[str, float]]  # By variant: "inference" and "step".
    timed_on: str

    @classmethod
    def read(cls, path: Path) -> "Results":
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls([], {}, "")

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self)).replace('{"variant"', '\n{"variant"') + "\n")

    def of(self, variant: str) -> dict[int, Row]:
        return {run["seed"]: run for run in self.runs if run["variant"] == variant}

    def ap(self, variant: str, share: float = 1.0) -> dict[int, float]:
        """By seed, after a share of the steps: on the line through the short and the full run, in their logarithm."""
        if share == 1:
            return {seed: run["scores"]["AP"] for seed, run in self.of(variant).items()}
        full, found = self.of(variant), {}
        for seed, short in self.of(variant + SHORT).items():
            if seed in full:
                back = math.log(share) / math.log(short["steps"] / full[seed]["steps"])
                found[seed] = (1 - back) * full[seed]["scores"]["AP"] + back * short["scores"]["AP"]
        return found

    def gains(self, variant: str, baseline: str, equal_time: bool = False) -> list[float]:
        """At equal time, the baseline has as many steps as fit into the variant's run."""
        ratio = self.milliseconds[variant]["step"] / self.milliseconds[baseline]["step"] if equal_time else 1
        ours, theirs = self.ap(variant), self.ap(baseline, ratio)
        return [ours[seed] - theirs[seed] for seed in ours if seed in theirs]

    def table(self, variants: Iterable[str]) -> list[Row]:
        names, rows = [name for name in variants if self.of(name)], []
        for name in names:
            runs, ms = list(self.of(name).values()), self.milliseconds.get(name, {})
            row: Row = {"node": name, "seeds": len(runs), "steps": round(fmean(run["steps"] for run in runs))}
            row |= {score: _mean_and_spread(run["scores"][score] for run in runs) for score in runs[0]["scores"]}
            if name.removesuffix(SHORT) != names[0]:
                row[f"AP less {names[0]}'s"] = _mean_and_spread(self.gains(name, names[0]), "+")
                row["at equal time"] = _mean_and_spread(self.gains(name, names[0], True), "+") if ms else None
            rows.append(row | {f"{kind} ms": taken for kind, taken in ms.items()})
        # The columns of the fullest row come first, so that they keep their order.
        fullest: Row = max(rows, key=len)
        return [dict.fromkeys(fullest) | row for row in rows]


def plot(studies: Mapping[str, Results], path: Path) -> None:
    """Each seed's AP, and their mean, against the whole detector's time."""
    figure = Figure((4 * len(studies), 3.4), layout="constrained")
    for axes, (title, results) in zip(figure.subplots(1, len(studies), squeeze=False)[0], studies.items(), strict=True):
        for name, ms in results.milliseconds.items():
            if aps := list(results.ap(name).values()):
                (mean,) = axes.plot(ms["inference"], fmean(aps), "o", markersize=9, label=name)
                axes.plot([ms["inference"]] * len(aps), aps, "_-", color=mean.get_color(), linewidth=0.8)
        axes.set(title=title, xlabel="milliseconds an image", ylabel="AP")
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=90)
