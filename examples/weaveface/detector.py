"""From images to faces."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from weaveface.errors import InputError
from weaveface.faces import Faces, joined, suppress, vote, with_close_ups
from weaveface.images import ImageSource, read_ahead, read_image
from weaveface.model.layers import fold_norms
from weaveface.model.network import Candidates, WeaveFace
from weaveface.replay import Replayer
from weaveface.settings import BENCHMARK_THRESHOLD, DEFAULT_THRESHOLD, require_range
from weaveface.tiles import plan_tiles
from weaveface.weights import load

# The paper's multi-scale test.
SHORT_SIDE, LONG_SIDE = 1024, 1920
SCALES = (0.5, 1.0, 1.5, 2.0)
SMALLEST_WHEN_REDUCED, LARGEST_WHEN_ENLARGED = 30, 100
# The network learns faces of up to about 450 pixels, and misses soft ones well below that. So each reduced view adds
# the faces that are over CLOSE_UP pixels in the view before it.
CLOSE_UP, LARGE_IMAGE, REDUCED_SIDE, LARGEST_STEP = 100, 600, 320, 4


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


def _resized(image: Image.Image, factor: float) -> Image.Image:
    size = (max(1, round(image.width * factor)), max(1, round(image.height * factor)))
    return image if size == image.size else image.resize(size, Image.Resampling.BILINEAR)


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))


class Detector:
    """Finds faces at full resolution, in the pixels of the upright image.

    An image is a path, a file's bytes, a binary file, a PIL image, or an array or a tensor: `[H, W, 3]` or `[3, H, W]`,
    in uint8 or in floats from 0 to 1.

    Args:
        weights: A name or a file for `weaveface.load`, or a network, which is moved to `device` and put in eval mode.
            By default the included weights.
        threshold: Faces must score over this.
        multi_scale: Run the paper's test: four sizes, each also mirrored, merged by voting.
        max_megapixels: A larger image is reduced to this first, which saves time but loses its smallest faces.
        device: By default a CUDA GPU if there is one.
        close_ups: Also search reduced copies of a large image, for faces too large for the network.
        bgr: Arrays and tensors are in OpenCV's order of channels.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str] | WeaveFace | None = None,
        threshold: float = DEFAULT_THRESHOLD,
        multi_scale: bool = False,
        max_megapixels: float | None = None,
        device: str | torch.device | None = None,
        close_ups: bool = True,
        bgr: bool = False,
    ) -> None:
        require_range("threshold", threshold, 0, 1)
        if max_megapixels is not None:
            require_range("max megapixels", max_megapixels, 0.001)
        self.threshold, self.multi_scale, self.max_megapixels = threshold, multi_scale, max_megapixels
        self.device, self.close_ups, self.bgr = choose_device(device), close_ups, bgr
        if not isinstance(weights, WeaveFace):  # A caller's own network stays as it is.
            fold_norms(weights := load(weights).eval().to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        self.candidates = Candidates(weights)
        self._run = Replayer(self.candidates.to(self.device).eval())

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...]) -> list[Faces]: ...
    @overload
    def __call__(self, image: np.ndarray | Tensor) -> Any: ...
    @overload
    def __call__(self, image: ImageSource) -> Faces: ...
    def __call__(self, image: Any) -> Faces | list[Faces]:
        """The faces of one image, best first, on the CPU. A list, or a batch with four axes, gives a list."""
        if not (isinstance(image, list | tuple) or getattr(image, "ndim", None) == 4):
            return self.find(self.prepare(image))
        found: list[Faces] = []
        for result in self.stream(list(image)):
            if isinstance(result, InputError):
                raise InputError(f"image {len(found)}: {result}")
            found.append(result[1])
        return found

    def stream(self, images: Iterable[ImageSource]) -> Iterator[tuple[Image.Image, Faces] | InputError]:
        """Each image with its faces, or the error that says why it is unreadable. Threads decode the next ones."""
        if isinstance(images, str | bytes | os.PathLike) or getattr(images, "ndim", 4) != 4:
            raise InputError("stream takes many images: for one, call the detector")
        for prepared in read_ahead(self.prepare, images, threads=1 if self.device.type == "cpu" else 4):
            if isinstance(error := prepared.exception(), InputError):
                yield error
            else:
                yield prepared.result().image, self.find(prepared.result())

    def prepare(self, source: ImageSource) -> Prepared:
        """Decoding and resizing: the work that can overlap the network."""
        image = read_image(source, self.bgr)
        largest = math.sqrt(1e6 * (self.max_megapixels or math.inf) / math.prod(image.size))
        if self.multi_scale:
            base = min(SHORT_SIDE / min(image.size), LONG_SIDE / max(image.size))
            return Prepared(image, [_pixels(_resized(image, min(base * scale, largest))) for scale in SCALES])
        views = [_resized(image, min(1, largest))]
        if self.close_ups and (side := min(views[0].size)) > LARGE_IMAGE:
            steps = math.ceil(math.log(side / REDUCED_SIDE, LARGEST_STEP))
            for _ in range(steps):
                views.append(_resized(views[-1], (REDUCED_SIDE / side) ** (1 / steps)))
        return Prepared(image, [*map(_pixels, views)])

    @torch.inference_mode()
    def find(self, prepared: Prepared) -> Faces:
        size = prepared.image.size
        faces = (self._vote if self.multi_scale else self._search)(prepared.views, *size)
        with torch.inference_mode(False):  # Gives ordinary tensors, which the caller may change in place.
            return faces.clipped(*size)

    def _look(self, view: Tensor, width: int, height: int, threshold: float) -> Faces:
        found = []
        for rows, columns in plan_tiles(*view.shape[:2]):
            faces = self._candidates(view[rows.pixels, columns.pixels], threshold)
            faces = faces.moved(columns.pixels.start, rows.pixels.start)
            x, y = faces.centres.T
            found.append(faces[columns.owns(x) & rows.owns(y)])
        return suppress(joined(found), threshold).scaled(width / view.shape[1], height / view.shape[0])

    def _candidates(self, tile: Tensor, threshold: float) -> Faces:
        boxes, scores, landmarks = (each[0] for each in self._run(tile[None].contiguous().to(self.device)))
        faces = Faces(boxes, scores, landmarks if self.candidates.network.config.landmarks else landmarks[:, :0])
        return faces[(scores > threshold).nonzero()[:, 0]].cpu()

    def _search(self, views: list[Tensor], width: int, height: int) -> Faces:
        faces = self._look(views[0], width, height, self.threshold)
        for larger, view in pairwise(views):
            found = self._look(view, width, height, self.threshold)
            faces = with_close_ups(faces, found[found.sizes.amax(1) * larger.shape[1] > CLOSE_UP * width])
        return faces

    def _vote(self, views: list[Tensor], width: int, height: int) -> Faces:
        # Weak candidates vote too, so that the threshold does not move the boxes.
        threshold = min(self.threshold, BENCHMARK_THRESHOLD)
        found = []
        for scale, view in zip(SCALES, views, strict=True):
            view = view.to(self.device)  # Once for both looks.
            mirrored = self._look(view.flip(1), width, height, threshold).mirrored(width)
            for faces in (self._look(view, width, height, threshold), mirrored):
                if scale < 1:
                    faces = faces[faces.sizes.amax(1) > SMALLEST_WHEN_REDUCED]
                elif scale > 1:
                    faces = faces[faces.sizes.amin(1) < LARGEST_WHEN_ENLARGED]
                found.append(faces)
        faces = vote(found)
        return faces[faces.scores > self.threshold]
