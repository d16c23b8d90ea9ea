"""Study 3: a YOLO11n that is trained on HIT-UAV, and gated necks on it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, RandomSampler
from torchvision.ops import box_convert
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.nms import non_max_suppression

from benchmarks.studies.augment import apply_changes, draw_changes
from benchmarks.studies.faces import NODES
from benchmarks.studies.hit_uav import (
    CLASSES,
    PHOTO_HEIGHT,
    PHOTO_WIDTH,
    WEIGHT_DECAY,
    AdamWLearner,
    objects_of,
    read_split,
    scores_of,
)
from benchmarks.studies.lockstep import checkpoint_of, read_checkpoint
from benchmarks.studies.study import Learner, Scores, Study, Variant, with_short_run
from efficientdet.data import EvaluationSet
from efficientdet.evaluation import Detection
from weave_fusion import closed_gates, swap_neck
from weaveface.training.muon import Muon

HEIGHT, WIDTH = PHOTO_HEIGHT // 2, PHOTO_WIDTH // 2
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


def _halved(photos: Any) -> Iterator[tuple[Tensor, Any]]:
    for squares, originals in DataLoader(EvaluationSet(photos, WIDTH), 8):
        yield squares[:, :, :HEIGHT].contiguous(memory_format=torch.channels_last), originals


def _labelled(objects: list[Tensor]) -> dict[str, Tensor]:
    boxes, classes = torch.cat(objects).split(4, 1)
    owners = torch.repeat_interleave(torch.tensor([len(rows) for rows in objects]))
    return {"batch_idx": owners, "cls": classes, "bboxes": box_convert(boxes, "xyxy", "cxcywh")}


class Host(Study):
    """Trains the detector that `Trained` starts from. The data is HIT-UAV's `normal_json`."""

    name, batch_size, timed_size, lr = "host", 16, (HEIGHT, WIDTH), 6e-3
    variants = {"host": Variant({})}  # noqa: RUF012

    def detector(self, variant: str, weights: Any = None) -> Any:
        detector, neck = DetectionModel("yolo11n.yaml", nc=len(CLASSES), verbose=False), self.variants[variant].neck
        if weights:
            detector.load_state_dict(weights)
        return swap_neck(detector, **neck) if neck else detector

    def learner(self, variant: str, device: torch.device) -> Learner:
        start = self.start()
        learner = _Learner(self.detector(variant, start).to(device, memory_format=torch.channels_last), self.lr)
        if start is None:  # From random weights, Muon gets further in the same time.
            learner.optimizer = Muon.of(learner.detector, self.lr, WEIGHT_DECAY)
        return learner

    def start(self) -> dict[str, Tensor] | None:
        return None

    def batches(self, seed: int, step: int, device: torch.device, workers: int) -> Iterator[tuple[tuple, Any]]:
        seed = (seed + (self.start() is not None)) << 24 | step  # Not the host's first batches again.
        photos = read_split(self.data, "train").photos
        # The set stays on the device: for a GPU, decoding would take ten cores.
        images = torch.cat([x.to(device, torch.float16) for x, _ in _halved(photos)])
        objects = pad_sequence([objects_of(photo, PHOTO_WIDTH, PHOTO_HEIGHT) for photo in photos], True, -1)

        def plan(chosen: list[int]) -> tuple[Any, ...]:
            inverse, gain, seen = draw_changes(objects[chosen])
            return torch.tensor(chosen), inverse, gain, _labelled(seen)

        places: Any = range(len(photos))
        sampler = RandomSampler(places, num_samples=1 << 40, generator=torch.manual_seed(seed))
        options: dict[str, Any] = {"num_workers": workers, "pin_memory": device.type == "cuda"}
        for planned in DataLoader(places, self.batch_size, sampler=sampler, collate_fn=plan, **options):
            chosen, inverse, gain, targets = tree_map(lambda x: x.to(device, non_blocking=True), planned)
            yield (apply_changes(images[chosen], inverse, gain),), targets

    @torch.no_grad()
    def score(self, detector: Any, device: torch.device) -> Scores:
        labels, found = read_split(self.data, self.split), []
        detector.to(device, memory_format=torch.channels_last).eval()
        for images, originals in _halved(labels.photos):
            kept = non_max_suppression(detector(images.to(device))[0].cpu(), 0.001, 0.7, max_det=100, max_time_img=60)
            for rows, scale in zip(kept, originals["img_scale"], strict=True):
                boxes = box_convert(rows[:, :4] * scale, "xyxy", "xywh").tolist()
                names = [CLASSES[int(number)] for number in rows[:, 5].tolist()]
                found.append(list(map(Detection, boxes, names, rows[:, 4].tolist())))
        return scores_of(labels, found)


class Trained(Host):
    """Goes on from the first seed of `Host`, whose folder is beside this one."""

    name, batch_size, lr = "trained", 8, 1e-3
    variants = with_short_run({"no swap": Variant({}), **GATED})

    def start(self) -> dict[str, Tensor]:
        return read_checkpoint(checkpoint_of(Host(self.data, self.folder.with_name(Host.name)), "host", 0))[0][""]

    def score(self, detector: Any, device: torch.device) -> Scores:
        scores = super().score(detector, device)
        if any(hasattr(layer, "weave") for layer in detector.model):
            with closed_gates(detector):
                scores["gates closed"] = super().score(detector, device)["AP"]
        return scores
