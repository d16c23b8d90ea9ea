"""The training loop, in one process or in each of those that `torchrun` starts."""

import hashlib
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from rich.console import Console
from torch import Tensor

from weaveface.detector import Detector
from weaveface.errors import InputError
from weaveface.files import refuse_existing
from weaveface.model.backbones import BACKBONES
from weaveface.model.network import WeaveFace
from weaveface.settings import BENCHMARK_THRESHOLD, Config, Execution, Recipe
from weaveface.storage import restore_optimizer
from weaveface.training.batches import Batch, batches, decode_all, share_of_step
from weaveface.training.checkpoint import RunState, read_checkpoint, save_checkpoint
from weaveface.training.dataset import Example, fingerprint, require_whole
from weaveface.training.graphs import EAGER_STEPS, GraphedStep
from weaveface.training.landmarks import landmark_share, with_predicted_landmarks
from weaveface.training.loss import TERMS
from weaveface.training.recipes import METHODS
from weaveface.training.report import CURVES, HISTORY, describe, progress_bar, write_curves
from weaveface.training.validation import Validation
from weaveface.weights import is_finite, load, save

CHECKPOINT, WEIGHTS = "checkpoint.safetensors", "weights.safetensors"
STEPS_PER_REPORT = 20
FEW_LANDMARKS = 0.1  # Below this share of the faces, the labels alone would not keep up a network's landmarks.
LOCK_SECONDS = 10  # The loading processes of a killed run may hold its lock for five.


def _accelerator(config: Config, execution: Execution) -> Accelerator:
    on_cpu = execution.cpu or not torch.cuda.is_available()
    precision = execution.precision
    if precision is None and not on_cpu:
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if precision == "fp16" and on_cpu:
        raise InputError("fp16 needs a GPU: on a CPU, use bf16 or fp32")
    # Some timm models keep layers that their feature maps do not pass through.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=config.backbone not in BACKBONES)
    mixed = "no" if precision in (None, "fp32") else precision
    return Accelerator(cpu=on_cpu, mixed_precision=mixed, kwargs_handlers=[ddp])


class Trainer:
    """Trains into `folder`, going on from the checkpoint there, if any. Only the first process uses the folder.

    `start` is an architecture, which begins with random weights, or a file of weights.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        folder: Path,
        start: Config | Path,
        recipe: Recipe,
        execution: Execution,
        validation: Validation | None = None,
    ) -> None:
        self.examples, self.folder, self.validation = examples, folder, validation
        self.recipe, self.execution = recipe, execution
        torch.manual_seed(recipe.seed)
        self.network = WeaveFace(start, recipe.pretrained) if isinstance(start, Config) else load(start).train()
        share, had_landmarks = landmark_share(examples), isinstance(start, Path) and self.network.config.landmarks
        self.network.config = replace(self.network.config, landmarks=had_landmarks or share > 0)
        self.landmark_source = start if isinstance(start, Path) and had_landmarks and share < FEW_LANDMARKS else None
        self.accelerator = accelerator = _accelerator(self.network.config, execution)
        if recipe.batch_size % accelerator.num_processes:
            raise InputError(
                f"batch size {recipe.batch_size} cannot be split over {accelerator.num_processes} processes"
            )
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self.console.quiet = not accelerator.is_main_process
        # A host-side group: the clock is shared without stalling a GPU, and it waits out a long validation.
        self.hosts: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=12)) if dist.is_initialized() else None

        self.network.to(accelerator.device)
        on_gpu = accelerator.device.type == "cuda"
        self.generator = (
            torch.cuda.default_generators[torch.cuda.current_device()] if on_gpu else torch.default_generator
        )
        self.method = METHODS[recipe.name](self.network, recipe)
        self.optimizer = self.method.optimizer
        self.state = RunState(fingerprint(examples))
        if isinstance(start, Config):
            self.method.initialise()
        else:
            self.state.start = hashlib.sha256(start.read_bytes()).hexdigest()[:16]
        self.losses: list[Tensor] = []
        self.cache: Tensor | None = None  # Runs on the same examples may hand theirs on.

    @property
    def epoch(self) -> float:
        return self.state.step * self.recipe.batch_size / len(self.examples)

    @property
    def progress(self) -> float:
        minutes = self.recipe.minutes
        return self.epoch / self.recipe.epochs if minutes is None else self.state.seconds / (60 * minutes)

    def run(self) -> Path:
        """Trains to the end, and returns the path of the weights."""
        with self._own_folder():
            self._resume()
            if self.progress < 1:
                self._train()
            elif self.accelerator.is_main_process:
                self._publish()  # The run may have been killed just after its last checkpoint.
        if self.hosts is not None:
            dist.barrier(self.hosts)
            self.accelerator.end_training()
        self.console.print(f"Finished after {self.state.step:,} steps: {self.folder / WEIGHTS}")
        return self.folder / WEIGHTS

    def _own_folder(self) -> AbstractContextManager[object]:
        if not self.accelerator.is_main_process:
            return nullcontext()
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.folder / ".lock").acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise InputError(f"another run is training into {self.folder}") from None

    def _resume(self) -> None:
        checkpoint = None
        if self.accelerator.is_main_process:
            if (self.folder / CHECKPOINT).exists():
                checkpoint = read_checkpoint(
                    self.folder / CHECKPOINT, self.network.config, self.recipe, self.state.data, self.state.start
                )
            else:
                for name in (WEIGHTS, HISTORY, CURVES):
                    refuse_existing(self.folder / name)
        (checkpoint,) = broadcast_object_list([checkpoint])
        if checkpoint is not None:
            self.network.load_state_dict(checkpoint.weights)
            restore_optimizer(self.optimizer, self.network, checkpoint.moments)
            self.state = checkpoint.state
            if self.accelerator.scaler and self.state.scaler:
                self.accelerator.scaler.load_state_dict(self.state.scaler)
            self.console.print(f"Resuming at step {self.state.step:,}")

    def _batches(self) -> Generator[Batch, None, None]:
        accelerator, size = self.accelerator, self.recipe.batch_size
        rank, processes, device = accelerator.process_index, accelerator.num_processes, accelerator.device
        local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        examples = self.examples
        if self.landmark_source:
            self.console.print("Adding the starting network's landmarks to the faces that have none")
            examples = with_predicted_landmarks(examples, load(self.landmark_source).to(device))
        elif not self.execution.cache:
            require_whole(examples)
        if self.execution.cache and self.cache is None:
            self.cache = decode_all(examples, device, local_processes)
        workers = self.execution.workers
        if workers is None:
            cores = psutil.cpu_count() // local_processes
            if device.type == "cpu":  # The network needs most of the cores itself.
                workers = 0 if self.execution.cache else max(1, cores // 4)
            else:
                workers = min(6 if self.execution.cache else 16, cores)
        places = (share_of_step(step, size, rank, processes) for step in count(self.state.step))
        return batches(examples, self.recipe, places, device, self.cache, workers)

    def _train(self) -> None:
        learn: Callable[[Batch], Tensor] = partial(self._learn, *self.accelerator.prepare(self.network, self.optimizer))
        # Compiling kernels and capturing a graph could take a short run's whole warm-up, so the clock waits for them.
        clock_step = self.state.step + 1
        if self._is_graphed():
            learn, clock_step = GraphedStep(learn), clock_step + EAGER_STEPS
        stream = self._batches()
        saved = self.state.seconds
        with progress_bar(self.console) as bar, closing(stream):
            task = bar.add_task("", total=1)
            while self.progress < 1:
                validations_due = self.epoch // self.execution.validate_every
                self._step(learn, next(stream))
                if self.state.step <= clock_step:
                    started = monotonic() - self.state.seconds
                self.state.seconds = self._first_process_value(monotonic() - started)
                if not self.accelerator.is_main_process:
                    continue
                finished = self.progress >= 1
                validate = finished or self.epoch // self.execution.validate_every > validations_due
                if finished or self.state.step % STEPS_PER_REPORT == 0:
                    self._record_losses()
                    bar.update(task, description=describe(self.state.losses[-1]))
                bar.update(task, completed=self.progress)
                if validate and self.validation:
                    self._validate(self.validation)
                if (
                    finished
                    or (validate and self.validation)
                    or self.state.seconds - saved >= self.execution.save_seconds
                ):
                    self._save()
                    saved = monotonic() - started

    def _is_graphed(self) -> bool:
        accelerator = self.accelerator
        on_one_gpu = accelerator.device.type == "cuda" and accelerator.num_processes == 1
        # A loss scale is checked on the host, and a timm model may read values there too.
        stays_on_device = accelerator.scaler is None and self.network.config.backbone in BACKBONES
        return self.execution.graphs and self.method.can_be_graphed and on_one_gpu and stays_on_device

    def _step(self, learn: Callable[[Batch], Tensor], batch: Batch) -> None:
        accelerator = self.accelerator
        # For backbones with dropout: seeding each step leaves no generator state to save.
        seed = np.random.SeedSequence([self.recipe.seed, self.state.step, accelerator.process_index])
        self.generator.manual_seed(int(seed.generate_state(1)[0]))
        self.method.schedule(self.progress)
        terms = learn(batch)
        if accelerator.is_main_process:
            self.losses.append(terms)
        self.state.step += 1

    def _learn(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
        accelerator = self.accelerator
        anchors = self.network.anchors(batch.images)
        terms = self.method.loss(model(batch.images), anchors, batch.faces, batch.owners, accelerator.reduce)
        terms = terms * accelerator.num_processes  # Each holds a share of the batch's loss, and DDP averages them.
        accelerator.backward(terms.sum())
        optimizer.step()
        optimizer.zero_grad()
        return terms.detach()

    def _first_process_value(self, value: float) -> float:
        shared = torch.tensor(value, dtype=torch.float64)
        if self.hosts is not None:
            dist.broadcast(shared, 0, self.hosts)
        return shared.item()

    def _record_losses(self) -> None:
        means = torch.stack(self.losses).nanmean(0).tolist()
        self.state.losses.append({"epoch": self.epoch, **dict(zip(TERMS, means, strict=True))})
        self.losses.clear()

    def score(self, validation: Validation) -> dict[str, float]:
        """The AP of the weights as they are."""
        network = WeaveFace(self.network.config)  # A copy, free of the mixed precision that wraps the original.
        network.load_state_dict(self.network.state_dict())
        return validation(Detector(network, BENCHMARK_THRESHOLD, device=self.accelerator.device, close_ups=False))

    def _validate(self, validation: Validation) -> None:
        self.state.validations.append({"epoch": self.epoch, **self.score(validation)})
        self.console.print(f"AP at {describe(self.state.validations[-1])}")

    def _save(self) -> None:
        if not is_finite(self.network):
            raise InputError(f"training diverged by step {self.state.step:,}: lower the learning rate")
        if self.accelerator.scaler:
            self.state.scaler = self.accelerator.scaler.state_dict()
        save_checkpoint(self.folder / CHECKPOINT, self.network, self.optimizer, self.recipe, self.state)
        self._publish()
        if self.state.losses:
            self.console.print(f"Saved step {self.state.step:,}. Loss at {describe(self.state.losses[-1])}")

    def _publish(self) -> None:
        """Writes the files that follow from the checkpoint."""
        save(self.network, self.folder / WEIGHTS)
        write_curves(self.folder, self.state)
