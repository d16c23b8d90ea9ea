"""Study 3: a YOLO11n that has levelled off on HIT-UAV, and gated necks on it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.ops import box_convert
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.nms import non_max_suppression

from benchmarks.studies.faces import NODES
from benchmarks.studies.hit_uav import CLASSES, AdamWLearner, read_split, scores_of, training_batches
from benchmarks.studies.lockstep import checkpoint_of, read_checkpoint
from benchmarks.studies.study import Learner, Scores, Study, Variant, with_short_runs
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


def _labelled(objects: list[Tensor]) -> dict[str, Tensor]:
    boxes, classes = torch.cat(objects).split(4, 1)
    owners = torch.repeat_interleave(torch.tensor([len(rows) for rows in objects]))
    return {"batch_idx": owners, "cls": classes, "bboxes": box_convert(boxes, "xyxy", "cxcywh")}


class Host(Study):
    """Trains the detector that `Trained` starts from. The data is HIT-UAV's `normal_json`."""

    name, batch_size, timed_size, lr = "host", 64, (640, 640), 3e-3
    variants = {"host": Variant({})}  # noqa: RUF012

    def detector(self, variant: str, weights: Any = None) -> Any:
        detector, neck = DetectionModel("yolo11n.yaml", nc=len(CLASSES), verbose=False), self.variants[variant].neck
        if weights:
            detector.load_state_dict(weights)
        return swap_neck(detector, **neck) if neck else detector

    def learner(self, variant: str, device: torch.device) -> Learner:
        return _Learner(self.detector(variant, self.start()).to(device, memory_format=torch.channels_last), self.lr)

    def start(self) -> dict[str, Tensor] | None:
        return None

    def batches(self, seed: int, step: int, device: torch.device, workers: int) -> Iterator[tuple[tuple, Any]]:
        seed = (seed + (self.start() is not None)) << 24 | step  # Not the host's first batches again.
        for images, targets in training_batches(self.data, SIZE, self.batch_size, _labelled, seed, device, workers):
            yield (images,), targets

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
