"""Ultralytics' multi-process training on a CPU, which it starts only for GPUs. Its launcher and workers are its own."""

from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import LOCAL_RANK, RANK


class TwoWorkers(DetectionTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.world_size, self.ddp = 2, LOCAL_RANK == -1

    def _setup_ddp(self):
        torch.distributed.init_process_group("gloo")

    def _setup_train(self):
        build = DistributedDataParallel.__init__

        def without_device(wrapper, model, device_ids, **options):
            build(wrapper, model, **options)

        with patch.object(DistributedDataParallel, "__init__", without_device):
            super()._setup_train()

    def final_eval(self):
        """The stock one asks CUDA for each worker's device."""
        weights = {name: weight.detach() for name, weight in self.model.module.named_parameters()}
        torch.save(weights, self.save_dir / f"rank{RANK}.pt")
