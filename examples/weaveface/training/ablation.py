"""Trains variants of the paper's network on one recipe, and tabulates their AP with its spread between seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from weaveface.errors import InputError
from weaveface.files import write_atomically
from weaveface.settings import VARIANTS, Execution, Recipe
from weaveface.training.dataset import Example
from weaveface.training.loop import Trainer
from weaveface.training.validation import Validation

TABLE = "ablation.md"
BASELINE = next(iter(VARIANTS))


def _mean_and_spread(values: Sequence[float], sign: str = "") -> str:
    return f"{fmean(values):{sign}.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def tabulate(results: Mapping[str, Sequence[Mapping[str, float]]]) -> str:
    """Markdown, from each variant's AP per seed and level. Differences pair the runs of one seed."""
    levels = list(results[BASELINE][0])
    means = {name: [fmean(run.values()) for run in runs] for name, runs in results.items()}
    rows = [["variant", "seeds", *levels, "mean", f"mean less {BASELINE}"], ["---"] * (len(levels) + 4)]
    for name, runs in results.items():
        gains = [ours - base for ours, base in zip(means[name], means[BASELINE], strict=False)]
        cells = [_mean_and_spread([run[level] for run in runs]) for level in levels]
        difference = "" if name == BASELINE else _mean_and_spread(gains, "+")
        rows.append([name, str(len(runs)), *cells, _mean_and_spread(means[name]), difference])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def ablate(
    examples: Sequence[Example],
    folder: Path,
    variants: Sequence[str],
    seeds: int,
    recipe: Recipe,
    execution: Execution,
    validation: Validation,
) -> str:
    """Runs or resumes the baseline and `variants`, a seed at a time, and rewrites the table after each run."""
    results: dict[str, list[dict[str, float]]] = {}
    cache = None
    for seed in range(seeds):
        for name in dict.fromkeys([BASELINE, *variants]):
            trainer = Trainer(
                examples, folder / f"{name}-{seed}", VARIANTS[name], replace(recipe, seed=seed), execution
            )
            if trainer.accelerator.num_processes > 1:
                raise InputError("ablations run in one process: start them without torchrun")
            trainer.console.print(f"Variant {name}, seed {seed}")
            trainer.cache = cache
            trainer.run()
            cache = trainer.cache
            results.setdefault(name, []).append(trainer.score(validation))
            write_atomically(folder / TABLE, tabulate(results).encode())
    return tabulate(results)
