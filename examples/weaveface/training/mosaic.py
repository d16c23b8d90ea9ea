"""The quick recipe's samples: grids of crops, each placed around a face and zoomed to give it a chosen size."""

from collections.abc import Sequence

import numpy as np

from weaveface.training.augment import Crop
from weaveface.training.dataset import Example

# By the tiles a side, as shares of a tile's side.
# Without small faces in large tiles, any large area free of seams would pass for a face.
FACE_SIZES = {1: (0.035, 1.0), 2: (0.07, 0.95), 3: (0.07, 0.6), 4: (0.08, 0.55)}
ZOOMS = (0.35, 2.0)  # Below this range bilinear resizing aliases; above it, a face is only blur.
BACKGROUND_SHARE = 0.3


class FacePicker:
    """Draws crops by the size of a face in them, so that rare large faces are seen as often as tiny ones."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        counts = np.array([len(example.points) for example in examples])
        boxes = np.concatenate([example.points[:, :2] for example in examples])
        sizes = (boxes[:, 1] - boxes[:, 0]).max(1)
        order = sizes.argsort(kind="stable")
        self.boxes, self.sizes = boxes[order], sizes[order]
        self.owners = np.repeat(np.arange(len(examples)), counts)[order]
        # A crop of a crowd holds many of its faces, so each of them is drawn less often.
        self.odds = np.cumsum(np.append(0, 1 / counts[self.owners]))

    def draw(self, grid: int, tile: int, rng: np.random.Generator) -> tuple[int, Crop]:
        """An example's index and a square of it, for a tile of `tile` pixels in a grid of `grid` a side."""
        wanted = tile * np.exp(rng.uniform(*np.log(FACE_SIZES[grid])))
        low, high = self.odds[self.sizes.searchsorted([wanted / ZOOMS[1], wanted / ZOOMS[0]])]
        face = min(int(self.odds.searchsorted(rng.uniform(low, high), "right")) - 1, len(self.sizes) - 1)
        index = int(self.owners[face])
        extent = np.array([self.examples[index].width, self.examples[index].height])
        side = int(np.clip(tile * self.sizes[face] / wanted, 1, extent.min()))
        anywhere = rng.random() < BACKGROUND_SHARE
        first, last = (np.zeros(2), extent - side) if anywhere else (self.boxes[face, 1] - side, self.boxes[face, 0])
        left, top = (first + rng.random(2) * (last - first)).clip(0, extent - side).astype(int).tolist()
        return index, Crop(left, top, side, side, bool(rng.random() < 0.5))
