"""From images to faces."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from weaveface.errors import InputError
from weaveface.faces import Faces, suppress, vote, with_close_ups
from weaveface.images import ImageSource, read_ahead, read_image
from weaveface.model.network import Candidates, WeaveFace
from weaveface.replay import Replayer
from weaveface.settings import BENCHMARK_THRESHOLD, DEFAULT_THRESHOLD, MAX_MEGAPIXELS, require_range
from weaveface.weights import load

MAX_SIDE = 16384
# The paper's multi-scale test.
SHORT_SIDE, LONG_SIDE = 1024, 1920
SCALES = (0.5, 1.0, 1.5, 2.0)
SMALLEST_WHEN_REDUCED, LARGEST_WHEN_ENLARGED = 30, 100
# The network learns faces of up to about 450 pixels. A larger image gets a second, reduced view for its close-ups.
CLOSE_UP, LARGE_IMAGE, REDUCED_SIDE = 300, 600, 320


class Prepared(NamedTuple):
    """An upright RGB image, and its uint8 `[H, W, 3]` pixels at each size that the network will see."""

    image: Image.Image
    views: list[Tensor]


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a CUDA GPU if there is one."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None


def _resized(image: Image.Image, factor: float) -> Tensor:
    size = (max(1, round(image.width * factor)), max(1, round(image.height * factor)))
    return torch.from_numpy(np.array(image if size == image.size else image.resize(size, Image.Resampling.BILINEAR)))


class Detector:
    """Finds faces in a path, a PIL image or an RGB array, in the pixels of the upright image.

    Args:
        weights: A file for `weaveface.load`, or a network, which is moved to `device` and put in eval mode.
            By default the included weights.
        threshold: Faces must score over this.
        multi_scale: Run the paper's test: four sizes, each also mirrored, merged by voting.
        max_megapixels: A larger image is reduced to this before the network sees it, which bounds the memory.
        device: By default a CUDA GPU if there is one.
        close_ups: Also search a reduced copy of a large image, for faces too large for the network.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str] | WeaveFace | None = None,
        threshold: float = DEFAULT_THRESHOLD,
        multi_scale: bool = False,
        max_megapixels: float = MAX_MEGAPIXELS,
        device: str | torch.device | None = None,
        close_ups: bool = True,
    ) -> None:
        require_range("threshold", threshold, 0, 1)
        require_range("max megapixels", max_megapixels, 0.001)
        self.threshold, self.multi_scale, self.max_megapixels = threshold, multi_scale, max_megapixels
        self.device, self.close_ups = choose_device(device), close_ups
        self.candidates = Candidates(weights if isinstance(weights, WeaveFace) else load(weights))
        self._run = Replayer(self.candidates.to(self.device).eval())

    def __call__(self, image: ImageSource) -> Faces:
        """The faces of one image, best first, on the CPU."""
        return self.find(self.prepare(image))

    def stream(self, images: Iterable[ImageSource]) -> Iterator[tuple[Image.Image, Faces] | InputError]:
        """Each image with its faces, or the error that says why it is unreadable. Threads decode the next ones."""
        for prepared in read_ahead(self.prepare, images, threads=1 if self.device.type == "cpu" else 4):
            if isinstance(error := prepared.exception(), InputError):
                yield error
            else:
                yield prepared.result().image, self.find(prepared.result())

    def prepare(self, source: ImageSource) -> Prepared:
        """Decoding and resizing: the work that can overlap the network."""
        image = read_image(source)
        largest = min(math.sqrt(1e6 * self.max_megapixels / math.prod(image.size)), MAX_SIDE / max(image.size))
        base = min(SHORT_SIDE / min(image.size), LONG_SIDE / max(image.size))
        factors = [base * scale for scale in SCALES] if self.multi_scale else [1.0]
        if self.close_ups and not self.multi_scale and min(image.size) * min(1, largest) > LARGE_IMAGE:
            factors.append(REDUCED_SIDE / min(image.size))
        return Prepared(image, [_resized(image, min(factor, largest)) for factor in factors])

    @torch.inference_mode()
    def find(self, prepared: Prepared) -> Faces:
        size = prepared.image.size
        views = [view.to(self.device) for view in prepared.views]
        faces = self._vote(views, *size) if self.multi_scale else self._search(views, *size)
        with torch.inference_mode(False):  # Gives ordinary tensors, which the caller may change in place.
            return faces.cpu().clipped(*size)

    def _look(self, view: Tensor, width: int, height: int, threshold: float) -> Faces:
        faces = suppress(Faces(*self._run(view[None]))[0], threshold)
        return faces.scaled(width / view.shape[1], height / view.shape[0])

    def _search(self, views: list[Tensor], width: int, height: int) -> Faces:
        faces, *reduced = (self._look(view, width, height, self.threshold) for view in views)
        for found in reduced:
            faces = with_close_ups(faces, found[found.sizes.amax(1) * views[0].shape[1] > CLOSE_UP * width])
        return faces

    def _vote(self, views: list[Tensor], width: int, height: int) -> Faces:
        # Weak candidates vote too, so that the threshold does not move the boxes.
        threshold = min(self.threshold, BENCHMARK_THRESHOLD)
        found = []
        for scale, view in zip(SCALES, views, strict=True):
            mirrored = self._look(view.flip(1), width, height, threshold).mirrored(width)
            for faces in (self._look(view, width, height, threshold), mirrored):
                if scale < 1:
                    faces = faces[faces.sizes.amax(1) > SMALLEST_WHEN_REDUCED]
                elif scale > 1:
                    faces = faces[faces.sizes.amin(1) < LARGEST_WHEN_ENLARGED]
                found.append(faces)
        faces = vote(found)
        return faces[faces.scores > self.threshold]
