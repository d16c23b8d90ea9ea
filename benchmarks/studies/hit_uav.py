"""What the two studies on HIT-UAV share: its files, its batches, its scores, and plain AdamW."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, RandomSampler
from torchvision.ops import box_convert

from benchmarks.studies.study import Learner, Scores
from efficientdet.coco import Labels, Photo, read_labels
from efficientdet.data import EvaluationSet
from efficientdet.evaluation import Detection, score
from weave_fusion import no_decay_parameters

CLASSES = ["Person", "Car", "Bicycle", "OtherVehicle"]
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


def draw_changes(objects: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A zoom, shift and mirroring for each image, as `affine_grid` takes them; its gain; and the objects still seen.

    A row of objects is `x1 y1 x2 y2` from 0 to 1, and a class, which is -1 for padding.
    """
    zoom, mirror, gain, *shift = torch.rand(5, len(objects), 1).unbind()
    scale = (0.7 + 0.8 * zoom) * torch.cat((torch.where(mirror < 0.5, -1, 1), torch.ones_like(mirror)), 1)
    offset = 0.8 * torch.cat(shift, 1) - 0.4
    inverse = torch.cat((torch.diag_embed(1 / scale), (-offset / scale).unsqueeze(2)), 2)
    corners = (2 * objects[..., :4].unflatten(2, (2, 2)) - 1) * scale[:, None, None] + offset[:, None, None]
    is_seen = (corners.mean(2).abs() < 1).all(2) & (objects[..., 4] >= 0)
    moved = torch.cat(((corners.sort(2).values.clamp(-1, 1).flatten(2) + 1) / 2, objects[..., 4:]), 2)
    return inverse, 0.7 + 0.6 * gain, [rows[seen] for rows, seen in zip(moved, is_seen, strict=True)]


def apply_changes(images: Tensor, inverse: Tensor, gain: Tensor) -> Tensor:
    grid = F.affine_grid(inverse, list(images.shape), align_corners=False)
    changed = F.grid_sample(images.float(), grid, align_corners=False) * gain[..., None, None]
    return changed.contiguous(memory_format=torch.channels_last)


def objects_of(photo: Photo, side: float) -> Tensor:
    rows = torch.tensor([[*box.xywh, CLASSES.index(box.name)] for box in photo.boxes]).view(-1, 5)
    return torch.cat((box_convert(rows[:, :4], "xywh", "xyxy") / side, rows[:, 4:]), 1)


def training_batches(
    folder: Path,
    size: int,
    batch_size: int,
    label: Callable[[list[Tensor]], Any],
    seed: int,
    device: torch.device,
    workers: int,
) -> Iterator[tuple[Tensor, Any]]:
    """Images, and what `label` makes of their objects. The set stays on the device: decoding would take ten cores."""
    photos = read_split(folder, "train").photos
    loader = DataLoader(EvaluationSet(photos, size), 32, num_workers=workers)
    parts, sides = zip(*((x.to(device, torch.float16), size * own["img_scale"]) for x, own in loader), strict=True)
    images, parts = torch.cat(parts), ()
    objects = pad_sequence(list(map(objects_of, photos, torch.cat(sides).tolist())), True, -1)

    def plan(chosen: list[int]) -> tuple[Any, ...]:
        inverse, gain, seen = draw_changes(objects[chosen])
        return torch.tensor(chosen), inverse, gain, label(seen)

    places: Any = range(len(photos))
    sampler = RandomSampler(places, num_samples=1 << 40, generator=torch.manual_seed(seed))
    options: dict[str, Any] = {"num_workers": workers, "pin_memory": device.type == "cuda"}
    for planned in DataLoader(places, batch_size, sampler=sampler, collate_fn=plan, **options):
        chosen, inverse, gain, targets = tree_map(lambda x: x.to(device, non_blocking=True), planned)
        yield apply_changes(images[chosen], inverse, gain), targets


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
