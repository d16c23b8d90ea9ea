"""The files that `weaveface detect` reads and writes."""

import os
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image

from weaveface.drawing import draw_faces
from weaveface.errors import InputError
from weaveface.evaluation.detections import format_wider_file
from weaveface.faces import Faces
from weaveface.files import refuse_existing, write_new
from weaveface.images import SUFFIXES
from weaveface.settings import BENCHMARK_THRESHOLD


def _images_below(folder: Path, skipped: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        skipped.append(f"{error.filename}: {error.strerror}")

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=note, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in visited)
        yield from (
            Path(parent, name) for name in sorted(names) if name[0] != "." and Path(name).suffix.lower() in SUFFIXES
        )


def find_images(paths: Sequence[Path]) -> tuple[dict[Path, Path], list[str]]:
    """Each image once, with its name below the folder that was given; and what could not be searched."""
    images: dict[Path, Path] = {}
    problems: list[str] = []
    for path in paths:
        if not path.is_dir():
            images.setdefault(path, Path(path.name))
        elif found := list(_images_below(path, problems)):
            for image in found:
                images.setdefault(image, image.relative_to(path))
        else:
            problems.append(f"{path}: no images in this folder")
    return images, problems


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
    faces = faces[faces.scores > BENCHMARK_THRESHOLD]
    text = format_wider_file(target.stem, faces.boxes.numpy(), faces.scores.numpy())
    write_new(target, text.encode(errors="replace"))


def write_drawing(target: Path, image: Image.Image, faces: Faces) -> Path:
    """Writes a JPEG for a JPEG or WebP and else a PNG, with a number after the name if that is taken."""
    draw_faces(image, faces)
    lossy = target.suffix.lower() in (".jpg", ".jpeg", ".jfif", ".webp", ".avif")
    content = BytesIO()
    image.save(content, "JPEG" if lossy else "PNG", quality=92, compress_level=1)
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
