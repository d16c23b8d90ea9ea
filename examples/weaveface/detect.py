"""The files that `weaveface detect` reads and writes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from weaveface.drawing import draw_faces
from weaveface.errors import InputError
from weaveface.evaluation.detections import format_wider_file
from weaveface.faces import Faces
from weaveface.files import refuse_existing, write_new
from weaveface.images import FORMATS, SUFFIXES, opened
from weaveface.settings import BENCHMARK_FACES, BENCHMARK_THRESHOLD

_OTHER_MEDIA = {
    "a video": ".3g2 .3gp .asf .avi .flv .h264 .hevc .m2ts .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv "
    ".vob .webm .wmv",
    "a camera's raw file": ".3fr .arw .cr2 .cr3 .crw .dng .erf .iiq .kdc .mrw .nef .nrw .orf .pef .raf .raw .rw2 .rwl "
    ".sr2 .srf .srw .x3f",
    "a picture in another format": ".dcm .dds .eps .exr .hdr .j2k .jp2 .jpf .jpx .jxl .jxr .pam .pcx .psb .psd .qoi "
    ".sgi .tga .xcf",
}
UNREAD = {suffix: kind for kind, suffixes in _OTHER_MEDIA.items() for suffix in suffixes.split()}
LOSSY = {suffix for name in ("JPEG", "WEBP", "AVIF", "HEIF") for suffix in FORMATS[name].split()}
MARK = b"Drawn by weaveface detect"  # In a drawing's comment, by which later runs know it wherever it lies.


def _header(path: Path) -> dict[Any, Any] | None:
    with suppress(InputError, OSError):
        if path.is_file():  # A pipe can be read only once.
            with opened(path) as image:
                return image.info
    return None


def _is_drawing(path: Path) -> bool:
    return path.suffix in (".jpg", ".png") and (_header(path) or {}).get("comment") in (MARK, MARK.decode())


def _is_media(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in SUFFIXES or suffix in UNREAD or _header(path) is not None


def _files_below(folder: Path, skipped: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        skipped.append(f"{error.filename}: {error.strerror}")

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=note, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in visited)
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def find_images(paths: Sequence[Path]) -> tuple[dict[Path, Path], list[str]]:
    """Each image once, with its name below the folder that was given; and what is not read or could not be searched."""
    media: dict[Path, Path] = {}
    problems: list[str] = []
    for path in paths:
        if path.is_dir():
            found = [file for file in _files_below(path, problems) if _is_media(file) and not _is_drawing(file)]
            for file in found:
                media.setdefault(file, file.relative_to(path))
            if not found:
                problems.append(f"{path}: no images in this folder")
        elif _is_drawing(path):
            problems.append(f"{path}: not read, since it is one of this command's own drawings")
        else:
            media.setdefault(path, Path(path.name))
    # By suffix, since a raw file would open as a TIFF and give its thumbnail.
    unread = {path: UNREAD[path.suffix.lower()] for path in media if path.suffix.lower() in UNREAD}
    problems += [f"{path}: not read, since it is {kind}" for path, kind in unread.items()]
    return {path: name for path, name in media.items() if path not in unread}, problems


def plan_wider_files(images: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Each image's `<folder>/<event>/<name>.txt`. The benchmark fixes these names, so a taken one is an error."""
    sources: dict[Path, Path] = {}
    for image in images:
        target = folder / Path(os.path.normpath(image.absolute())).parent.name / f"{image.stem}.txt"
        refuse_existing(target)
        if sources.setdefault(target, image) != image:
            raise InputError(f"{sources[target]} and {image} would both be written to {target}")
    return {image: target for target, image in sources.items()}


def write_wider_file(target: Path, faces: Faces) -> None:
    faces = faces[faces.scores > BENCHMARK_THRESHOLD][:BENCHMARK_FACES]
    text = format_wider_file(target.stem, faces.boxes.numpy(), faces.scores.numpy())
    write_new(target, text.encode(errors="replace"))


def write_drawing(target: Path, image: Image.Image, faces: Faces) -> Path:
    """Writes a JPEG for a lossy format and else a PNG, with a number after the name if that is taken."""
    draw_faces(image, faces)
    lossy, content, text = target.suffix.lower() in LOSSY, BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("comment", MARK)
    image.save(content, "JPEG" if lossy else "PNG", quality=92, compress_level=1, comment=MARK, pnginfo=text)
    names = (f"{target.stem}{f'-{n}' if n > 1 else ''}{'.jpg' if lossy else '.png'}" for n in count(1))
    free = next(path for path in map(target.with_name, names) if not os.path.lexists(path))
    write_new(free, content.getvalue())
    return free


def as_record(path: Path, image: Image.Image, faces: Faces, drawing: Path | None) -> dict[str, Any]:
    boxes, landmarks = (each.double().round(decimals=2).tolist() for each in (faces.boxes, faces.landmarks))
    found = [
        {"box": box, "score": round(score, 4), "landmarks": points}
        for box, score, points in zip(boxes, faces.scores.tolist(), landmarks, strict=True)
    ]
    record = {"image": str(path), "width": image.width, "height": image.height, "faces": found}
    return record | {"drawing": str(drawing)} if drawing else record
