"""YOLO's labels: a text file for each image, with a line for each box, in shares of the image's size."""

from collections.abc import Collection
from pathlib import Path

from weaveface.errors import InputError
from weaveface.files import Line, read_lines
from weaveface.images import SUFFIXES, read_size
from weaveface.labels.labelled import FORMATS, Entry, Labelled, as_points, face_classes, face_points, list_problems

EXPECTED = "'class x y w h' in shares of the image, alone or with five 'x y' or five 'x y visibility'"
HELD_OUT = ("val", "valid", "test")
NOT_LABELS = ("classes", "labels", "readme")  # What labelling tools write beside them.
MOST_SHARE = 1.5  # Boxes may overhang their image; far larger numbers are pixels.


def _label_folder(folder: Path) -> Path:
    return folder / "labels" if (folder / "labels").is_dir() else folder


def image_folder(folder: Path) -> Path:
    """The same path with `images` for its last `labels`, or else the labels' own folder."""
    folder = _label_folder(folder).absolute()
    for parent in (folder, *folder.parents):
        if parent.name == "labels" and (images := parent.with_name("images") / folder.relative_to(parent)).is_dir():
            return images
    return folder


def _files_by_stem(folder: Path, suffixes: Collection[str]) -> dict[Path, Path]:
    found: dict[Path, Path] = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.suffix.lower() not in suffixes or any(part.startswith(".") for part in name.parts):
            continue
        if found.setdefault(stem := name.with_suffix(""), path) != path:
            raise InputError(f"{path} and {found[stem]} have the same name, so they cannot be paired with labels")
    return found


def _parse(line: Line) -> tuple[str, list[float]]:
    kind, *values = line.as_numbers((5, 15, 20), EXPECTED)
    if kind < 0 or kind % 1 or max(values[:4]) > MOST_SHARE:
        raise line.error(EXPECTED)
    x, y, width, height, *marks = values
    return str(int(kind)), face_points((x - width / 2, y - height / 2, width, height), marks)


def read_faces(folder: Path, images: Path, classes: Collection[str]) -> list[Labelled]:
    """An image without a label file has no faces."""
    folder = _label_folder(folder)
    if (folder / "train").is_dir() and any((folder / name).is_dir() for name in HELD_OUT):
        raise InputError(f"{folder} holds held-out images too: give {folder / 'train'}")
    files, photos = _files_by_stem(folder, {".txt"}), _files_by_stem(images, SUFFIXES)
    if not files.keys() & photos.keys():
        raise InputError(f"{folder} has no .txt file that is named as an image in {images}: {FORMATS}")
    unpaired = [path for stem, path in files.items() if stem not in photos]
    problems = [f"{path}: no such image in {images}" for path in unpaired if path.stem.lower() not in NOT_LABELS]
    parsed = []
    for stem, photo in photos.items():
        try:
            lines = read_lines(files[stem]) if stem in files else []
            parsed.append((photo, read_size(photo), [(line, *_parse(line)) for line in lines]))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError(list_problems(problems))
    chosen = face_classes(folder, {kind for *_, rows in parsed for _, kind, _ in rows}, classes)
    labelled = []
    for photo, size, rows in parsed:
        faces = {line: face for line, kind, face in rows if kind in chosen}
        points = as_points(list(faces.values()))
        points *= size
        labelled.append(Labelled(photo.relative_to(images).as_posix(), points, Entry(str(folder)), list(faces)))
    return labelled
