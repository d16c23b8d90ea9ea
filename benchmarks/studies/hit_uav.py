"""What the two studies on HIT-UAV share: its files, its scores, and plain AdamW."""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torchvision.ops import box_convert

from benchmarks.studies.study import Learner, Scores
from efficientdet.coco import Labels, Photo, read_labels
from efficientdet.evaluation import Detection, score
from weave_fusion import no_decay_parameters

CLASSES = ["Person", "Car", "Bicycle", "OtherVehicle"]
PHOTO_WIDTH, PHOTO_HEIGHT = 640, 512
WARM_UP, WEIGHT_DECAY, MAX_GRADIENT_NORM = 0.05, 0.05, 10.0


def read_split(folder: Path, split: str) -> Labels:
    """From the set's `normal_json`, which is COCO's format but for two keys. "DontCare" boxes are left out."""
    document = json.loads((folder / "annotations" / f"{split}.json").read_bytes())
    coco = {
        "images": [image | {"file_name": image["filename"]} for image in document["images"]],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
        "annotations": [box for box in document["annotation"] if box["category_id"] < len(CLASSES)],
    }
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "coco.json")).write_text(json.dumps(coco))
        return read_labels(file, folder / split)


def objects_of(photo: Photo, width: float, height: float) -> Tensor:
    """A row for each: `x1 y1 x2 y2` as shares of the width and the height, and its class."""
    rows = torch.tensor([[*box.xywh, CLASSES.index(box.name)] for box in photo.boxes]).view(-1, 5)
    return torch.cat((box_convert(rows[:, :4], "xywh", "xyxy") / torch.tensor([width, height] * 2), rows[:, 4:]), 1)


def scores_of(labels: Labels, found: list[list[Detection]]) -> Scores:
    metrics = score(labels, found)
    return {name: 100 * (metrics[name] or 0) for name in ("AP", "AP50")}


class AdamWLearner(Learner):
    """A warm-up and a cosine, with no start or rate of its own for any layer."""

    def __init__(self, detector: nn.Module, lr: float) -> None:
        super().__init__()
        self.detector, self.lr = detector, lr
        groups = param_groups_weight_decay(detector, WEIGHT_DECAY, no_weight_decay_list=no_decay_parameters(detector))
        self.optimizer = torch.optim.AdamW(groups, lr, fused=True)
        self.trained = [parameter for group in groups for parameter in group["params"]]

    def update(self, progress: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * min(1, 0.01 + progress / WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
        nn.utils.clip_grad_norm_(self.trained, MAX_GRADIENT_NORM)
        self.optimizer.step()
