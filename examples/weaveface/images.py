"""Any supported picture as upright 8-bit RGB."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from weaveface.errors import InputError

# Photo formats only: some of Pillow's other readers start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif"}

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray
Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{path}: not an image in a supported format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many types on a damaged file.
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise InputError("the image has no pixels")
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range: convert them to 8 or 16 bits")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}
    return image


def read_image(source: ImageSource) -> Image.Image:
    """A new RGB image, turned as its EXIF tag says, with anything transparent on white."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)):
            raise InputError(f"an array must be uint8 [height, width, 3], not {source.dtype} {list(source.shape)}")
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"an image must be a path, a PIL image or a NumPy array, not {type(source).__name__}")
    with _opened(source) as image:
        return _upright_rgb(image)


def read_size(path: os.PathLike[str]) -> tuple[int, int]:
    """The width and height that `read_image` will give, from the file's header."""
    with _opened(path) as image:
        # Pillow turns a TIFF, and its size, by itself.
        sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def read_ahead(read: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Future[Result]]:
    """`read` of each item in order, running in threads at most `threads` items ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > threads:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
