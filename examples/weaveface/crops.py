"""Square pictures of faces in a standard pose."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

Points = Sequence[Sequence[float]]

# ArcFace (Deng, Guo, Xue and Zafeiriou, CVPR 2019) has the landmarks here in its 112 pixels, as most recognisers do.
_ARCFACE = ((38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041))
FIVE_POINTS: Points = [(x / 112, y / 112) for x, y in _ARCFACE]


def crop_to_match(image: Image.Image, points: Points, places: Points, size: int) -> Image.Image:
    """The crop in which the image's `points` are nearest to `places`, which are in shares of its side."""
    # As complex numbers, to turn and scale is to multiply, so the best fit is a straight line's.
    source, target = np.array(points) @ (1, 1j), size * np.array(places) @ (1, 1j)
    spread = source - source.mean()
    step = np.vdot(spread, spread) / np.vdot(spread, target) if spread.any() else 1
    origin = source.mean() - step * target.mean()
    # Pillow's transforms do not smooth, so a large face is sampled finely and then reduced.
    fineness = int(np.clip(np.ceil(abs(step)), 1, max(1, min(image.size) // size)))
    step /= fineness
    matrix = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
    fine = image.transform((size * fineness,) * 2, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return fine.reduce(fineness)
