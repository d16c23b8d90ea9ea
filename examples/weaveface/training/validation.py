"""AP on held-out images during training."""

from pathlib import Path

import numpy as np

from weaveface.detect import find_images
from weaveface.detector import Detector
from weaveface.errors import InputError
from weaveface.evaluation import wider
from weaveface.evaluation.detections import Detections
from weaveface.images import read_size


class Validation:
    """The images in a folder, scored at their own size by the WIDER FACE protocol. Checks both when it is made.

    With `every`, only one image in so many is taken.
    """

    def __init__(self, images: Path, ground_truth: Path, every: int = 1) -> None:
        truth = wider.read_truth(ground_truth)
        self.paths: dict[str, Path] = {}
        found, problems = find_images([images])
        if problems:
            raise InputError(problems[0])
        for path in list(found)[::every]:
            read_size(path)
            if path.stem not in truth:
                raise InputError(f"{ground_truth} has no ground truth for {path}")
            if self.paths.setdefault(path.stem, path) != path:
                raise InputError(f"{path} and {self.paths[path.stem]} have the same name")
        self.truth = {name: truth[name] for name in self.paths}

    def detect(self, detector: Detector) -> dict[str, Detections]:
        detections = {}
        for name, result in zip(self.paths, detector.stream(self.paths.values()), strict=True):
            if isinstance(result, InputError):
                raise result
            _, faces = result
            boxes, scores = faces.boxes.double().numpy(), faces.scores.double().numpy()
            detections[name] = Detections(boxes, scores, np.arange(len(faces)))
        return detections

    def __call__(self, detector: Detector) -> dict[str, float]:
        curves = wider.curves(self.detect(detector), self.truth)
        return {level: curve.ap for level, curve in curves.items() if curve.faces}
