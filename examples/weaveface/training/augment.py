"""The paper's augmentation. The host draws a few numbers per image; all pixel work is batched on the device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weaveface.model.anchors import MIRRORED_LANDMARKS
from weaveface.model.pixels import MEAN_BGR

CROP_TRIALS = 250
COLOUR_RANGES = {"brightness": (-32, 32), "contrast": (0.5, 1.5), "saturation": (0.5, 1.5), "hue": (-36, 36)}
_GREY = np.full((3, 3), 1 / 3)
_QUARTER_TURN_OF_HUE = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)


class Crop(NamedTuple):
    """A part of an image, which is padded at the right or bottom to a square and then perhaps mirrored."""

    left: int
    top: int
    width: int
    height: int
    mirrored: bool


def draw_crop(points: np.ndarray, width: int, height: int, scales: Sequence[float], rng: np.random.Generator) -> Crop:
    """A square that holds a whole face, or failing that the whole image."""
    mirrored = bool(rng.random() < 0.5)
    sides = (rng.choice(scales, (CROP_TRIALS, 1)) * min(width, height)).astype(int).clip(1)
    corners = rng.integers(0, (width, height) - sides, endpoint=True)
    for corner, (side,) in zip(corners, sides.tolist(), strict=True):
        if ((points[:, 0] >= corner) & (points[:, 1] <= corner + side)).all(1).any():
            return Crop(int(corner[0]), int(corner[1]), side, side, mirrored)
    return Crop(0, 0, width, height, mirrored)


def faces_within(points: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """The faces whose centre is in an image of that width and height, with their boxes cut to it."""
    centres = points[:, :2].mean(1)
    points = points[((centres > 0) & (centres < extent)).all(1)]
    points[:, :2] = points[:, :2].clip(0, extent)
    return points


def crop_points(points: np.ndarray, crop: Crop, size: int) -> np.ndarray:
    """The faces whose centre is in the crop, in the pixels of the `size` x `size` result."""
    extent = np.array([crop.width, crop.height], np.float32)
    points = faces_within(points - np.array([crop.left, crop.top], np.float32), extent)
    points *= size / extent.max()
    if crop.mirrored:
        points[..., 0] = size - points[..., 0]
        points[:, :2, 0] = points[:, [1, 0], 0]
        points[:, 2:] = points[:, 2:][:, MIRRORED_LANDMARKS]
    return points


def colour_matrix(brightness: float = 0, contrast: float = 1, saturation: float = 1, hue: float = 0) -> np.ndarray:
    """`[4, 3]`, from a row (R, G, B, 255) to jittered (B, G, R). Hue turns about the grey axis, in degrees."""
    angle = np.radians(hue)
    mix = _GREY + saturation * (np.cos(angle) * (np.eye(3) - _GREY) + np.sin(angle) * _QUARTER_TURN_OF_HUE)
    return (contrast * np.vstack([mix.T, np.full(3, brightness / 255)]))[:, ::-1].astype(np.float32)


def draw_colours(rng: np.random.Generator, ranges: Mapping[str, tuple[float, float]] = COLOUR_RANGES) -> np.ndarray:
    return colour_matrix(**{name: rng.uniform(*span) for name, span in ranges.items() if rng.random() < 0.5})


def _taps(centres: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two pixels on either side of each position along an axis, and the weight of the second."""
    position = (centres - 0.5).clamp(min=0)
    before = position.long()
    return before.minimum(length - 1), (before + 1).minimum(length - 1), position.frac()


def render(pixels: Tensor, windows: Tensor, colours: Tensor, size: int) -> Tensor:
    """Crops, resizes, mirrors, jitters and normalises a batch: the network's `[B, 3, size, size]`.

    Args:
        pixels: Images of any sizes end to end, flattened, an int32 (R, G, B, 255) for each pixel.
        windows: `[B, 5]`: a crop's first index in `pixels`, the step between its rows, width, height, mirrored.
        colours: `[B, 4, 3]`, from `colour_matrix`.
    """
    start, row_step, width, height, mirrored = windows[:, :, None].unbind(1)
    ys = (torch.arange(size, device=pixels.device) + 0.5) * (width.maximum(height) / size)
    xs = torch.where(mirrored.bool(), ys.flip(1), ys)
    (top, bottom, down), (left, right, across) = _taps(ys, height), _taps(xs, width)

    def gather(rows: Tensor, columns: Tensor) -> Tensor:
        index = (start + rows * row_step)[:, :, None] + columns[:, None]
        return pixels.index_select(0, index.flatten()).view(torch.uint8).view(-1, size, 4 * size).float()

    # Rows stay flat as [B, size, size * channels], which keeps every broadcast off the innermost axis.
    across = across.repeat_interleave(4, dim=1)[:, None]
    upper, lower = (gather(rows, left).lerp_(gather(rows, right), across) for rows in (top, bottom))
    bgr = (colours.mT @ upper.lerp_(lower, down[..., None]).view(-1, size * size, 4).mT).view(-1, 3, size, size)
    for plane, mean in zip(bgr.clamp_(0, 255).unbind(1), MEAN_BGR, strict=True):
        plane.sub_(mean)
    return bgr.mul_((ys < height).float()[:, None, :, None]).mul_((xs < width).float()[:, None, None])
