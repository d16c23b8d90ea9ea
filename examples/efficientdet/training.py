"""The training loop, for one process or for many under torchrun."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from effdet import DetBenchTrain
from timm.layers import convert_sync_batchnorm
from timm.optim import create_optimizer_v2, param_groups_weight_decay
from timm.utils import ModelEmaV3
from torch.utils.data import DataLoader, DistributedSampler

from weave_fusion import no_decay_parameters
from weaveface.storage import optimizer_state, restore_optimizer

from . import InputError
from .checkpoint import Checkpoint
from .coco import Labels
from .data import TrainingSet, collate
from .evaluation import with_progress
from .model import COARSEST_STRIDE, Architecture

AVERAGE_DECAY = 0.9998
MAX_GRADIENT_NORM = 10.0


class Optimizer(StrEnum):
    ADAMW = "adamw"
    MOMENTUM = "momentum"


@dataclass(frozen=True)
class Recipe:
    """The settings that a resumed run must share with the run that it continues."""

    images: int
    epochs: int
    batch_size: int
    optimizer: str
    lr: float
    weight_decay: float
    min_scale: float
    max_scale: float
    seed: int

    def lr_at(self, step: int, steps_per_epoch: int) -> float:
        """A linear warm-up over one epoch (at least 100 steps, at most a tenth of the run), then a cosine to zero."""
        total = self.epochs * steps_per_epoch
        warm_up = min(max(steps_per_epoch, 100), total / 10)
        return self.lr * min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / total)) / 2


class Trainer:
    """A detector, the moving average of its weights that is evaluated, and their optimizer and data."""

    def __init__(
        self,
        labels: Labels,
        architecture: Architecture,
        recipe: Recipe,
        accelerator: Accelerator,
        pretrained: bool,
        workers: int,
    ) -> None:
        self.architecture, self.recipe, self.accelerator, self.epoch = architecture, recipe, accelerator, 0
        processes = accelerator.num_processes
        if recipe.batch_size % processes:
            raise InputError(f"--batch-size {recipe.batch_size} cannot be shared equally by {processes} processes")
        batch_size = min(recipe.batch_size, len(labels.photos)) // processes
        if batch_size < (fewest := 2 if architecture.image_size == COARSEST_STRIDE else 1):
            raise InputError(f"each process needs {fewest} or more images per batch at this --image-size")
        samples = TrainingSet(
            labels.photos, architecture.classes, architecture.image_size, (recipe.min_scale, recipe.max_scale)
        )
        self.sampler: DistributedSampler[Any] = DistributedSampler(
            samples, processes, accelerator.process_index, seed=recipe.seed
        )
        self.loader = DataLoader(
            samples, batch_size, sampler=self.sampler, num_workers=workers, collate_fn=collate, drop_last=True
        )

        set_seed(recipe.seed)
        self.detector = architecture.build(pretrained).to(accelerator.device, memory_format=torch.channels_last)
        self.average = ModelEmaV3(self.detector, AVERAGE_DECAY, use_warmup=True)
        if processes > 1 and accelerator.device.type == "cuda":
            # PyTorch's own conversion would drop the activations that timm keeps inside its BatchNorm layers.
            self.detector = convert_sync_batchnorm(self.detector)
        spared = no_decay_parameters(self.detector)
        groups = param_groups_weight_decay(self.detector, recipe.weight_decay, no_weight_decay_list=spared)
        optimizer = create_optimizer_v2(groups, recipe.optimizer, recipe.lr)
        self.bench, self.optimizer = accelerator.prepare(DetBenchTrain(self.detector), optimizer)

    def checkpoint(self) -> Checkpoint:
        groups = {"model": self.detector.state_dict(), "average": self.average.module.state_dict()}
        for name, values in optimizer_state(self.optimizer, self.detector).items():
            for key, value in values.items():
                groups.setdefault(f"optimizer.{key}", {})[name] = value
        return Checkpoint(self.architecture, asdict(self.recipe), self.epoch, groups)

    def resume(self, saved: Checkpoint) -> None:
        then, now = asdict(saved.architecture) | saved.recipe, asdict(self.architecture) | asdict(self.recipe)
        if changed := [f"{key} was {then[key]}, not {now[key]}" for key in then if then[key] != now[key]]:
            raise InputError(f"--resume needs the data and options of the first run: {'; '.join(changed)}")
        self.epoch = saved.epoch
        self.detector.load_state_dict(saved.groups["model"])
        self.average.module.load_state_dict(saved.groups["average"])
        kinds = {key.split(".")[1]: group for key, group in saved.groups.items() if key.startswith("optimizer.")}
        names = dict(self.detector.named_parameters())
        state = {name: {kind: group[name] for kind, group in kinds.items()} for name in names}
        restore_optimizer(self.optimizer, self.detector, state)

    def _run_epoch(self) -> float:
        accelerator, steps = self.accelerator, len(self.loader)
        # Seeding each epoch makes a resumed run repeat an uninterrupted one.
        set_seed((self.recipe.seed + self.epoch * accelerator.num_processes + accelerator.process_index) % 2**32)
        self.sampler.set_epoch(self.epoch)
        total = torch.zeros((), device=accelerator.device)
        batches = with_progress(self.loader, f"epoch {self.epoch + 1}/{self.recipe.epochs}", accelerator)
        for step, (images, targets) in enumerate(batches, self.epoch * steps):
            for group in self.optimizer.param_groups:
                group["lr"] = self.recipe.lr_at(step, steps)
            images = images.to(accelerator.device, memory_format=torch.channels_last)
            loss = self.bench(images, {key: value.to(accelerator.device) for key, value in targets.items()})["loss"]
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(self.detector.parameters(), MAX_GRADIENT_NORM)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.average.update(self.detector, step)
            total += loss.detach()
        return float(accelerator.reduce(total / steps, "mean"))

    def epochs(self, path: Path) -> Iterator[float]:
        """Trains to the end, and yields each epoch's mean loss once its checkpoint is at `path`."""
        while self.epoch < self.recipe.epochs:
            loss = self._run_epoch()
            if not (math.isfinite(loss) and all(weight.isfinite().all() for weight in self.detector.parameters())):
                raise InputError(f"training diverged in epoch {self.epoch + 1}, which is not saved: lower --lr")
            self.epoch += 1
            if self.accelerator.is_main_process:
                self.checkpoint().save(path)
            yield loss
