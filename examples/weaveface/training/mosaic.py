"""Samples that are grids of crops, each placed around a face and zoomed to give it a chosen size."""

from collections.abc import Sequence

import numpy as np

from weaveface.training.augment import Crop
from weaveface.training.dataset import Example

# By the tiles a side, as shares of a tile's side.
# Without small faces in large tiles, any large area free of seams would pass for a face.
FACE_SIZES = {1: (0.035, 1.0), 2: (0.07, 0.95), 3: (0.07, 0.6), 4: (0.08, 0.55)}
ZOOMS = (0.35, 2.0)  # Below this range bilinear resizing aliases; above it, a face is only blur.
BACKGROUND_SHARE = 0.3
# The same for the varied recipes, whose larger samples also hold faces that overflow them.
VARIED_FACE_SIZES = {1: (0.04, 1.2), 2: (0.05, 0.95), 3: (0.05, 0.7), 4: (0.05, 0.55)}
VARIED_BACKGROUND_SHARE = 0.15
MOST_FACELESS_SHARE = 0.12  # of their tiles, from images without faces


class FacePicker:
    """Draws crops by the size of a face in them, so that rare large faces are seen as often as tiny ones."""

    def __init__(self, examples: Sequence[Example], varied: bool = False) -> None:
        self.examples = examples
        self.face_sizes = VARIED_FACE_SIZES if varied else FACE_SIZES
        self.background_share = VARIED_BACKGROUND_SHARE if varied else BACKGROUND_SHARE
        counts = np.array([len(example.points) for example in examples])
        self.faceless = np.flatnonzero(counts == 0)
        self.faceless_share = min(len(self.faceless) / len(examples), MOST_FACELESS_SHARE) if varied else 0
        boxes = np.concatenate([example.points[:, :2] for example in examples])
        sizes = (boxes[:, 1] - boxes[:, 0]).max(1)
        order = sizes.argsort(kind="stable")
        self.boxes, self.sizes = boxes[order], sizes[order]
        self.owners = np.repeat(np.arange(len(examples)), counts)[order]
        # A crop of a crowd holds many of its faces, so each of them is drawn less often.
        self.odds = np.cumsum(np.append(0, 1 / counts[self.owners]))

    def draw(self, grid: int, tile: int, rng: np.random.Generator) -> tuple[int, Crop]:
        """An example's index and a square of it, for a tile of `tile` pixels in a grid of `grid` a side."""
        if self.faceless_share and rng.random() < self.faceless_share:
            return self._draw_faceless(tile, rng)
        wanted = tile * np.exp(rng.uniform(*np.log(self.face_sizes[grid])))
        low, high = self.odds[self.sizes.searchsorted([wanted / ZOOMS[1], wanted / ZOOMS[0]])]
        face = min(int(self.odds.searchsorted(rng.uniform(low, high), "right")) - 1, len(self.sizes) - 1)
        index = int(self.owners[face])
        extent = np.array([self.examples[index].width, self.examples[index].height])
        side = int(np.clip(tile * self.sizes[face] / wanted, 1, extent.min()))
        anywhere = rng.random() < self.background_share
        first, last = (np.zeros(2), extent - side) if anywhere else (self.boxes[face, 1] - side, self.boxes[face, 0])
        left, top = (first + rng.random(2) * (last - first)).clip(0, extent - side).astype(int).tolist()
        return index, Crop(left, top, side, side, bool(rng.random() < 0.5))

    def _draw_faceless(self, tile: int, rng: np.random.Generator) -> tuple[int, Crop]:
        index = int(rng.choice(self.faceless))
        _, width, height, _ = self.examples[index]
        side = int(np.clip(tile / np.exp(rng.uniform(*np.log(ZOOMS))), 1, min(width, height)))
        left, top = rng.integers((width - side, height - side), endpoint=True).tolist()
        return index, Crop(left, top, side, side, bool(rng.random() < 0.5))
