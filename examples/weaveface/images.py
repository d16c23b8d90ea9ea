"""Any supported picture as upright 8-bit RGB."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MappingView
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from io import BytesIO
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from weaveface.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

# Photo formats only: some of Pillow's other readers start outside programs.
FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .jfi .pjpeg .pjp .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp .dib",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
    "AVIF": ".avif .avifs",
    "HEIF": ".heic .heif .hif .heics .heifs",
}
SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes.split()}
CHANNELS = (1, 3, 4)

type ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | Tensor

# Not only after a failure: Ultralytics replaces `Image.open`, and would then install a decoder of its own.
register_heif_opener()


def _name_of(file: Any) -> object:
    return file if isinstance(file, str | os.PathLike) else getattr(file, "name", "the given bytes")


@contextmanager
def opened(file: Any) -> Iterator[Image.Image]:
    """The image at a path or in a binary file, not yet decoded. Whatever goes wrong is an error that names it."""
    name = _name_of(file)
    try:
        is_pipe = hasattr(file, "read") and not (hasattr(file, "seekable") and file.seekable())
        with Image.open(BytesIO(file.read()) if is_pipe else file, formats=[*FORMATS, "DIB"]) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{name}: not an image in a supported format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many types on a damaged file.
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or str(error).strip()}") from None


def _from_pixels(given: Any, bgr: bool) -> Image.Image:
    """From an array or a tensor. Where both ends could be the channels, each follows its library's custom."""
    is_tensor = not isinstance(given, np.ndarray)
    pixels = (given.float() if given.is_floating_point() else given).numpy(force=True) if is_tensor else given
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and len(pixels) in CHANNELS and (is_tensor or pixels.shape[2] not in CHANNELS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in CHANNELS:
        raise InputError(f"pixels must be [height, width, 3] or [3, height, width], not {list(given.shape)}")
    if pixels.dtype.kind == "f":
        low, high = (pixels.min(), pixels.max()) if pixels.size else (0, 0)
        if not -1 / 510 < low <= high < 1 + 1 / 510:
            raise InputError(f"floating-point pixels must be from 0 to 1, not from {low:.4g} to {high:.4g}")
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise InputError(f"pixels must be uint8, or floating-point from 0 to 1, not {given.dtype}")
    image = Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    if bgr and image.mode != "L":
        blue, green, red, *alpha = image.split()
        return Image.merge(image.mode, (red, green, blue, *alpha))
    return image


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


def read_image(source: ImageSource, bgr: bool = False) -> Image.Image:
    """A new RGB image, turned as its EXIF tag says, with anything transparent on white.

    `bgr` says that an array or a tensor is in OpenCV's order of channels.
    """
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    if isinstance(source, np.ndarray) or hasattr(source, "is_floating_point"):  # This file does not import torch.
        return _upright_rgb(_from_pixels(source, bgr))
    if isinstance(source, bytes | bytearray | memoryview):
        source = BytesIO(source)
    if not (isinstance(source, str | os.PathLike) or hasattr(source, "read")):
        kinds = "a path, bytes, a binary file, a PIL image, an array or a tensor"
        raise InputError(f"an image must be {kinds}, not {type(source).__name__}")
    with opened(source) as image:
        picture = _upright_rgb(image)
        # The further frames of a camera's JPEG are previews and gain maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            warnings.warn(f"{_name_of(source)} has several frames: only one is read", stacklevel=2)
        return picture


def read_size(path: os.PathLike[str]) -> tuple[int, int]:
    """The width and height that `read_image` will give, from the file's header."""
    with opened(path) as image:
        # Pillow turns a TIFF, and its size, by itself.
        sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def read_ahead[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Future[Result]]:
    """`read` of each item in order, running in threads at most `threads` items ahead of the consumer.

    Anything but a plain container may refill one buffer, or rewrite one file, for each item. So it is asked for the
    next only when the last has been read.
    """
    is_settled = isinstance(items, list | tuple | dict | MappingView)
    threads = threads if is_settled else 1
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > threads:
                yield pending.popleft()
            if not is_settled:
                wait(pending)
        while pending:
            yield pending.popleft()
