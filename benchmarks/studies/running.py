"""Trains and scores a study's runs, in as many processes as are asked for."""

import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch

from benchmarks.harness import machine
from benchmarks.studies.lockstep import Budget, checkpoint_of, read_checkpoint, train
from benchmarks.studies.study import Study


def _start_process() -> None:
    multiprocessing.set_start_method("fork", force=True)  # For the loaders' workers.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # A focal loss makes many, and each costs a CPU a hundred cycles.


def _score(study: Study, variant: str, seed: int, device: str) -> dict[str, Any]:
    checkpoint = checkpoint_of(study, variant, seed)
    if not (file := checkpoint.with_suffix(f".{study.split}.json")).exists():
        (groups, header), detector = read_checkpoint(checkpoint), study.detector(variant)
        detector.load_state_dict(groups[""])
        row = {"variant": variant, "seed": seed, "steps": header["steps"], "loss": round(header["loss"], 4)}
        scores = {name: round(ap, 2) for name, ap in study.score(detector, torch.device(device)).items()}
        print(f"{checkpoint.stem}: {scores}", flush=True)
        file.write_text(json.dumps(row | {"scores": scores, "machine": machine(device)}))
    return json.loads(file.read_text())


def run(
    study: Study,
    groups: Sequence[tuple[int, Sequence[str]]],
    budget: Budget,
    device: str,
    jobs: int,
    workers: int,
) -> list[dict[str, Any]]:
    """Each of `groups` is a seed and the variants that share its batches. Gives a row for each run."""
    study.folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_process) as pool:
        training = {
            pool.submit(train, study, variants, seed, budget, torch.device(device), workers): (seed, variants)
            for seed, variants in groups
        }
        for _ in range(jobs - len(groups)):
            pool.submit(id, study)  # The processes that will score do their imports meanwhile.
        scoring = []
        for done in as_completed(training):
            done.result()
            seed, variants = training[done]
            scoring += [pool.submit(_score, study, variant, seed, device) for variant in variants]
        return sorted((each.result() for each in scoring), key=lambda row: (row["variant"], row["seed"]))
