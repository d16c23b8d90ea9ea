"""Images per second of `weaveface train`, against the network's bare forward and backward step."""

import tempfile
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks.harness import DEFAULT_DEVICE, ROOT, Work, publish, save
from weaveface import Config, Recipe, WeaveFace
from weaveface.settings import Execution
from weaveface.training.dataset import Example, read_examples
from weaveface.training.loop import Trainer


def bare_step(recipe: Recipe, device: str) -> Work:
    network = WeaveFace().to(device)
    images = 50 * torch.randn(recipe.batch_size, recipe.size, recipe.size, 3, device=device).permute(0, 3, 1, 2)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            predictions = network(images)
        torch.stack([each.mean() for each in predictions]).sum().backward()
        network.zero_grad()

    step()
    return step


def seconds_per_step(examples: Sequence[Example], recipe: Recipe, device: str, cache: bool) -> tuple[float, float]:
    """Of training and of the bare step, which take turns after a warm-up so that a drift of the machine hits both."""
    # On a GPU, loading runs ahead during a pause, so there is one long turn.
    turn, turns = (40, 1) if device == "cuda" else (1, 6)
    bare, marks = bare_step(recipe, device), []

    def mark() -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    def after_step(*_: object) -> None:
        if (trainer.state.step + 1) % turn == 0:
            mark()
            if len(marks) > 1:
                for _step in range(turn):
                    bare()
                mark()

    needed = turn * (turns + 1) * recipe.batch_size
    spread = [examples[index * len(examples) // needed] for index in range(needed)]
    execution = Execution(cpu=device == "cpu", precision="bf16" if device == "cuda" else None, cache=cache)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(spread, Path(folder), Config(), recipe, execution)
        trainer.console.quiet = True
        trainer.optimizer.register_step_post_hook(after_step)
        trainer.run()
    training, alone = np.median(np.diff(marks).reshape(turns, 2), axis=0) / turn
    return float(training), float(alone)


def main(labels: Path = ROOT.parent / "shared/data/widerface/train/label.txt", device: str = DEFAULT_DEVICE) -> None:
    examples, _ = read_examples(labels)
    rows = []
    for (size, batch_size), cache in product(
        [(640, 32), (320, 64)] if device == "cuda" else [(640, 4), (320, 8)], (False, True)
    ):
        training, bare = seconds_per_step(examples, Recipe(epochs=1, batch_size=batch_size, size=size), device, cache)
        rows.append(
            {
                "size": size,
                "batch": batch_size,
                "images from": "cache" if cache else "files",
                "bare step, images/s": batch_size / bare,
                "training, images/s": batch_size / training,
                "share, %": 100 * bare / training,
            }
        )
    save("weaveface-train", device, rows)
    publish("weaveface-speed.md", "train", device, rows)


if __name__ == "__main__":
    typer.run(main)
