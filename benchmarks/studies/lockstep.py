"""Trains all variants of one seed on the same batches, which pairs their results and loads each batch once."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.studies.study import Study
from weaveface.storage import FileFormat, optimizer_state, restore_optimizer

CHECKPOINT = FileFormat("weave_fusion.study", "version", 1)
SAVE_SECONDS = 600


class Budget(NamedTuple):
    """Either one. With a clock, the variants of a seed still take equal steps."""

    steps: int | None
    seconds: float | None


class _Mixed(nn.Module):
    def __init__(self, inner: nn.Module, enabled: bool) -> None:
        super().__init__()
        self.inner, self.enabled = inner, enabled

    def forward(self, *inputs: Tensor) -> Any:
        with torch.autocast(inputs[0].device.type, torch.bfloat16, self.enabled, cache_enabled=False):
            outputs = self.inner(*inputs)
        return tree_map(Tensor.float, outputs)


def _has_bfloat16(device: torch.device) -> bool:
    """Without the instructions, a CPU takes fifteen times as long as in float32."""
    return device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def checkpoint_of(study: Study, variant: str, seed: int) -> Path:
    return study.folder / f"{variant.replace(',', '').replace(' ', '-')}-{seed}.safetensors"


def read_checkpoint(path: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """The weights under "", each parameter's optimizer state under its name, and how far the run is."""
    tensors, header = CHECKPOINT.read(path)
    groups: dict[str, dict[str, Tensor]] = {}
    for key, x in tensors.items():
        group, name = key.split("/")
        groups.setdefault(group, {})[name] = x
    return groups, header


class _Run:
    """One variant. On a GPU it is a graph on a stream of its own, so that small networks fill the card together."""

    def __init__(self, study: Study, variant: str, seed: int, budget: Budget, device: torch.device) -> None:
        torch.manual_seed(seed)
        self.learner, self.share = study.learner(variant, device), study.variants[variant].share
        self.path, self.budget, self.steps, self.seconds = checkpoint_of(study, variant, seed), budget, 0, 0.0
        self.stream = torch.cuda.Stream() if device.type == "cuda" else None
        self.mixed = _Mixed(self.learner, study.is_mixed and _has_bfloat16(device))
        self.network: Any = None if self.stream else self.mixed
        self.losses: deque[Tensor] = deque(maxlen=100)
        if self.path.exists():
            groups, header = read_checkpoint(self.path)
            if header["budget"] != list(budget):
                raise ValueError(f"{self.path} has the budget {Budget(*header['budget'])}, not {budget}")
            self.learner.detector.load_state_dict(groups.pop(""))
            restore_optimizer(self.learner.optimizer, self.learner.detector, groups)
            self.steps, self.seconds = header["steps"], header["seconds"]

    @property
    def progress(self) -> float:
        steps, seconds = self.budget
        return (self.seconds / seconds if seconds else self.steps / (steps or 1)) / self.share

    def _on_own_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def forward(self, inputs: tuple[Tensor, ...], targets: Any) -> None:
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())
            for x in tree_leaves((inputs, targets)):
                x.record_stream(self.stream)
        with self._on_own_stream():
            if self.network is None:
                # Graphs that were captured on one stream would share cuBLAS's workspace.
                torch.cuda.graph.default_capture_stream = self.stream
                example = tuple(x.clone() for x in inputs)
                self.network = torch.cuda.make_graphed_callables(self.mixed, example, 1, True)
            self.outputs, self.targets = self.network(*inputs), targets

    def backward(self) -> None:
        with self._on_own_stream():
            loss = self.learner.loss(self.outputs, self.targets)
            loss.backward()
            self.learner.update(self.progress)
            self.learner.zero_grad()
            self.losses.append(loss.detach())
        self.steps += 1

    def save(self) -> None:
        detector = self.learner.detector
        groups = {"": detector.state_dict(), **optimizer_state(self.learner.optimizer, detector)}
        with self._on_own_stream():
            tensors = {f"{group}/{name}": x.cpu() for group, members in groups.items() for name, x in members.items()}
            loss = torch.stack([*self.losses]).mean().item()
        header = {"budget": self.budget, "steps": self.steps, "seconds": self.seconds, "loss": loss}
        CHECKPOINT.write(self.path, tensors, header)
        print(f"{self.path.stem}: step {self.steps:,} after {self.seconds:.0f} s, loss {loss:.4f}", flush=True)


def train(study: Study, variants: Sequence[str], seed: int, budget: Budget, device: torch.device, workers: int) -> None:
    """Starts or resumes the runs, and leaves each one's checkpoint in the study's folder."""
    runs = [run for name in variants if (run := _Run(study, name, seed, budget, device)).progress < 1]
    if not runs:
        return
    batches = study.batches(seed, min(run.steps for run in runs), device, workers)
    saved, clock = monotonic(), None  # The first step, which compiles and captures, is not counted.
    while runs:
        batch = next(batches)
        for run in runs:
            run.forward(*batch)
        for run in runs:
            run.backward()
        elapsed, clock = monotonic() - (clock or monotonic()), monotonic()
        is_due = clock - saved > SAVE_SECONDS
        for run in runs:
            run.seconds += elapsed
            if is_due or run.progress >= 1:
                run.save()
        saved, runs = clock if is_due else saved, [run for run in runs if run.progress < 1]
