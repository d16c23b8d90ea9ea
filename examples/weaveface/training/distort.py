"""Turned, blurred and partly covered tiles. As in `augment`, the host draws numbers and the device does the work."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from weaveface.training.augment import draw_colours, faces_within

# Shares of the tiles.
TILTED, LYING, BLURRED, COVERED, GREY, TINTED, DARK = 0.35, 0.04, 0.2, 0.3, 0.08, 0.3, 0.08
TILT_DEGREES, LYING_DEGREES, STRETCH = 18, 100, 0.08
SMALLEST_COVERED_FACE = 24  # pixels
# Milder than the paper's: the colour of skin is much of what a tiny face shows.
COLOUR_RANGES = {"brightness": (-25, 25), "contrast": (0.65, 1.35), "saturation": (0.6, 1.4), "hue": (-15, 15)}


class Distortion(NamedTuple):
    """What happens to a tile, in this order. The defaults change nothing. Lengths are in pixels."""

    angle: float = 0.0  # clockwise about the centre, in radians
    stretch: float = 1.0  # of the width, and inversely of the height
    cover_x: float = -1.0  # an ellipse's centre and radii
    cover_y: float = -1.0
    cover_width: float = 1.0
    cover_height: float = 1.0
    plainness: float = 0.0  # 0 fills it with another part of the tile, 1 with a colour
    blue: float = 0.0
    green: float = 0.0
    red: float = 0.0
    blur: float = 0.0


def draw_lighting(rng: np.random.Generator) -> np.ndarray:
    """Jittered colours, at times grey, tinted or dark."""
    colours = draw_colours(rng, COLOUR_RANGES)
    if rng.random() < GREY:
        colours[:] = colours.mean(1, keepdims=True)
    if rng.random() < TINTED:
        colours *= rng.lognormal(0, 0.09, 3)
    if rng.random() < DARK:
        colours *= rng.uniform(0.3, 0.7)
    return colours


def turn_points(points: np.ndarray, angle: float, stretch: float, side: int) -> np.ndarray:
    """The faces that stay in a tile. A box follows the ellipse within it: its corners would make it too large."""
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = np.array([[cos * stretch, sin / stretch], [-sin * stretch, cos / stretch]], np.float32)
    radii = np.sqrt(((points[:, 1] - points[:, 0]) / 2) ** 2 @ matrix**2)
    points = (points - side / 2) @ matrix + side / 2
    centres = points[:, :2].mean(1)
    points[:, 0], points[:, 1] = centres - radii, centres + radii
    return faces_within(points, np.array([side, side], np.float32))


def draw_distortion(points: np.ndarray, side: int, rng: np.random.Generator) -> tuple[Distortion, np.ndarray]:
    """A distortion for a tile with these faces, and where it puts them."""
    angle, stretch, cover = 0.0, 1.0, list[Any]()
    if (turn := rng.random()) < TILTED + LYING:
        angle = math.radians(rng.normal(0, TILT_DEGREES) if turn < TILTED else rng.uniform(-1, 1) * LYING_DEGREES)
        stretch = rng.lognormal(0, STRETCH)
        points = turn_points(points, angle, stretch, side)
    boxes = points[(points[:, 1] - points[:, 0]).min(1) >= SMALLEST_COVERED_FACE, :2]
    if len(boxes) and rng.random() < COVERED:
        low, high = boxes[rng.integers(len(boxes))]
        colour = rng.uniform(-90, 110) + rng.normal(0, 20, 3)
        cover = [*rng.uniform(low, high), *(high - low) * rng.uniform(0.15, 0.5, 2), rng.choice([0, 0.8]), *colour]
    blur = rng.uniform(0.5, 1) * (rng.random() < BLURRED)
    return Distortion(angle, stretch, *cover)._replace(blur=blur), points


def _pixel_centres(tiles: Tensor) -> tuple[Tensor, Tensor]:
    xs = torch.arange(tiles.shape[2], device=tiles.device) + 0.5
    return xs, xs[:, None]


def _turn(tiles: Tensor, asked: Any) -> Tensor:
    xs, ys = (2 * each / tiles.shape[2] - 1 for each in _pixel_centres(tiles))
    across, down, cos, sin = xs / asked.stretch, ys * asked.stretch, asked.angle.cos(), asked.angle.sin()
    grid = torch.stack([across * cos + down * sin, down * cos - across * sin], dim=-1)
    return F.grid_sample(tiles, grid, align_corners=False)


def _cover(tiles: Tensor, asked: Any) -> Tensor:
    (xs, ys), colour = _pixel_centres(tiles), torch.stack([asked.blue, asked.green, asked.red], dim=1)
    # Upside down, any face in the filling no longer looks like one.
    filling = tiles.roll(tiles.shape[2] // 2, 3).flip(2).lerp_(colour, asked.plainness[:, None])
    covered = ((xs - asked.cover_x) / asked.cover_width) ** 2 < 1 - ((ys - asked.cover_y) / asked.cover_height) ** 2
    return torch.where(covered[:, None], filling, tiles)


def _blur(tiles: Tensor, asked: Any) -> Tensor:
    sums = F.pad(tiles, (1, 1, 1, 1), "replicate")
    for axis in (2, 3):  # On a CPU, `avg_pool2d` takes five times as long.
        before, own, after = sums.unfold(axis, 3, 1).unbind(-1)
        sums = (before + own).add_(after)
    return tiles.lerp_(sums.div_(9), asked.blur[:, None])


def distort(tiles: Tensor, distortions: Tensor) -> Tensor:
    """Changes each of the normalised `[B, 3, side, side]` tiles in place, by a row of `Distortion` on the host."""
    differs: Any = Distortion(*(distortions != torch.tensor(Distortion())).T)
    for change, is_asked in (
        (_turn, differs.angle | differs.stretch),
        (_cover, differs.cover_x),
        (_blur, differs.blur),
    ):
        if len(chosen := is_asked.nonzero()[:, 0]):
            places, rows = (x.to(tiles.device, non_blocking=True) for x in (chosen, distortions[chosen]))
            tiles.index_copy_(0, places, change(tiles.index_select(0, places), Distortion(*rows.T[..., None, None])))
    return tiles
