"""Study 3: a YOLO11n that has levelled off on HIT-UAV, and gated necks on it."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchvision.ops import box_convert
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.nms import non_max_suppression

from benchmarks.studies.faces import NODES
from benchmarks.studies.hit_uav import CLASSES, AdamWLearner, read_split, scores_of
from benchmarks.studies.lockstep import checkpoint_of, read_checkpoint
from benchmarks.studies.study import Learner, Scores, Study, Variant, with_short_runs
from efficientdet.coco import Photo
from efficientdet.data import EvaluationSet
from efficientdet.evaluation import Detection
from weave_fusion import closed_gates, swap_neck

SIZE = 384
GATED = {f"gated {name}": NODES[name] for name in ("sum", "WMF", "weave2")}


class _Learner(AdamWLearner):
    def __init__(self, detector: Any, lr: float) -> None:
        super().__init__(detector, lr)
        detector.args = get_cfg()
        self.criterion = detector.init_criterion()

    def forward(self, images: Tensor) -> Any:
        found = self.detector(images)
        return found["boxes"], found["scores"], [x.detach()[:, :1] for x in found["feats"]]  # Only their sizes count.

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        found = dict(zip(("boxes", "scores", "feats"), outputs, strict=True))
        return self.criterion(found, targets)[0].sum() / len(outputs[0])


def _augmented(images: Tensor, objects: Tensor) -> tuple[tuple[Tensor], dict[str, Tensor]]:
    """Zooms, shifts, mirrors and brightens a batch. A row of `objects` is corners from -1 to 1, then a class or -1."""
    zoom, mirror, gain, *shift = torch.rand(5, len(images), 1).unbind()
    scale = (0.7 + 0.8 * zoom) * torch.cat((torch.where(mirror < 0.5, -1, 1), torch.ones_like(mirror)), 1)
    offset = 0.8 * torch.cat(shift, 1) - 0.4
    inverse = torch.cat((torch.diag_embed(1 / scale), (-offset / scale).unsqueeze(2)), 2)
    inverse, gain = (x.to(images.device, non_blocking=True) for x in (inverse, 0.7 + 0.6 * gain))
    grid = F.affine_grid(inverse, list(images.shape), align_corners=False)
    images = F.grid_sample(images.float(), grid, align_corners=False) * gain[..., None, None]

    corners = objects[..., :4].unflatten(2, (2, 2)) * scale[:, None, None] + offset[:, None, None]
    owners, rows = ((objects[..., 4] >= 0) & (corners.mean(2).abs() < 1).all(2)).nonzero().unbind(1)
    seen = (corners[owners, rows].sort(1).values.clamp(-1, 1).flatten(1) + 1) / 2
    targets = {"batch_idx": owners, "cls": objects[owners, rows, 4], "bboxes": box_convert(seen, "xyxy", "cxcywh")}
    targets = {name: x.to(images.device, non_blocking=True) for name, x in targets.items()}
    return (images.contiguous(memory_format=torch.channels_last),), targets


def _objects_of(photo: Photo, scale: float) -> Tensor:
    rows = torch.tensor([[*box.xywh, CLASSES.index(box.name)] for box in photo.boxes]).view(-1, 5)
    return torch.cat((box_convert(rows[:, :4], "xywh", "xyxy") * (2 / SIZE / scale) - 1, rows[:, 4:]), 1)


class Host(Study):
    """Trains the detector that `Trained` starts from. The data is HIT-UAV's `normal_json`."""

    name, batch_size, timed_size, lr = "host", 64, (640, 640), 3e-3
    variants = {"host": Variant({})}  # noqa: RUF012

    def detector(self, variant: str, weights: Any = None) -> nn.Module:
        detector, neck = DetectionModel("yolo11n.yaml", nc=len(CLASSES), verbose=False), self.variants[variant].neck
        if weights:
            detector.load_state_dict(weights)
        return swap_neck(detector, **neck) if neck else detector

    def learner(self, variant: str, device: torch.device) -> Learner:
        return _Learner(self.detector(variant, self.start()).to(device, memory_format=torch.channels_last), self.lr)

    def start(self) -> dict[str, Tensor] | None:
        return None

    def batches(self, seed: int, step: int, device: torch.device, workers: int) -> Iterator[tuple[tuple, Any]]:
        """The whole set stays on the device: decoding it for each batch would take ten cores."""
        photos = read_split(self.data, "train").photos
        loader = DataLoader(EvaluationSet(photos, SIZE), 32, num_workers=workers)
        parts, scales = zip(*((x.to(device, torch.float16), sizes["img_scale"]) for x, sizes in loader), strict=True)
        images, parts = torch.cat(parts), ()
        objects = pad_sequence(list(map(_objects_of, photos, torch.cat(scales).tolist())), True, -1)
        torch.manual_seed((seed + (self.start() is not None)) << 24 | step)  # Not the host's first batches again.
        while True:
            for chosen in torch.randperm(len(images)).split(self.batch_size):
                if len(chosen) == min(self.batch_size, len(images)):
                    yield _augmented(images[chosen.to(device, non_blocking=True)], objects[chosen])

    @torch.no_grad()
    def score(self, detector: Any, device: torch.device) -> Scores:
        labels, found = read_split(self.data, "test"), []
        detector.to(device).eval()
        for images, originals in DataLoader(EvaluationSet(labels.photos, SIZE), 32):
            kept = non_max_suppression(detector(images.to(device))[0].cpu(), 0.001, 0.7, max_det=100, max_time_img=60)
            for rows, scale in zip(kept, originals["img_scale"], strict=True):
                boxes = box_convert(rows[:, :4] * scale, "xyxy", "xywh").tolist()
                names = [CLASSES[int(number)] for number in rows[:, 5].tolist()]
                found.append(list(map(Detection, boxes, names, rows[:, 4].tolist())))
        return scores_of(labels, found)


class Trained(Host):
    """Goes on from the first seed of `Host`, whose folder is beside this one."""

    name, batch_size, lr = "trained", 16, 1e-3
    variants = with_short_runs({"no swap": Variant({}), **GATED}, "gated WMF", "gated weave2")

    def start(self) -> dict[str, Tensor]:
        return read_checkpoint(checkpoint_of(Host(self.data, self.folder.with_name(Host.name)), "host", 0))[0][""]

    def score(self, detector: Any, device: torch.device) -> Scores:
        scores = super().score(detector, device)
        if any(hasattr(layer, "weave") for layer in detector.model):
            with closed_gates(detector):
                scores["gates closed"] = super().score(detector, device)["AP"]
        return scores
