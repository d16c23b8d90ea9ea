import struct
import threading
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import box_iou, nms

from weaveface import Detector, Faces, InputError, WeaveFace
from weaveface.faces import suppress, vote, with_close_ups
from weaveface.images import read_image, read_size
from weaveface_tests.helpers import SMALL, DarkBoxFinder, dark_box

SIZE, BOX = (120, 80), (20, 10, 50, 50)


def assert_one_face(faces, box, pixels=1e-3):
    box = torch.tensor([box], dtype=torch.float32)
    landmarks = box[:, None, :2] + DarkBoxFinder.places * (box[0, 2:] - box[0, :2])
    torch.testing.assert_close((faces.boxes, faces.landmarks), (box, landmarks), atol=pixels, rtol=0)


@pytest.fixture(scope="module")
def detector():
    return Detector(DarkBoxFinder(), device="cpu")


def test_paths_pil_images_and_arrays(detector, tmp_path):
    image = dark_box(SIZE, BOX)
    image.save(tmp_path / "a.png")
    for source in (image, tmp_path / "a.png", str(tmp_path / "a.png"), np.asarray(image)[..., ::-1]):
        assert_one_face(detector(source), BOX)
    faces = detector(image)
    assert faces.scores.tolist() == pytest.approx([0.880797])
    assert faces.boxes.add_(1).tolist() == [pytest.approx([21, 11, 51, 51])]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90")])
def test_exif_orientation(detector, tmp_path, suffix, orientation, stored):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    dark_box(SIZE, BOX).transpose(Image.Transpose[stored]).save(path, exif=exif)
    assert read_size(path) == read_image(path).size == SIZE
    assert_one_face(detector(path), BOX)
    with Image.open(path) as image:
        assert_one_face(detector(image), BOX)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "jpg"),
        ("CMYK", "jpg"),
        ("P", "gif"),
        ("LA", "png"),
        ("RGBA", "png"),
        ("16", "png"),
        ("16", "tif"),
        ("16", "pgm"),
    ],
)
def test_colour_modes(detector, tmp_path, mode, suffix):
    image = dark_box(SIZE, BOX)
    if mode == "16":
        image = Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257)
    else:
        image = image.convert(mode, dither=Image.Dither.NONE)
    if "A" in mode:
        image.paste(Image.new(mode, (30, 30)), (80, 40))  # black, but invisible
    image.save(tmp_path / f"a.{suffix}")
    assert_one_face(detector(tmp_path / f"a.{suffix}"), BOX)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"not uint8 \[3, 8, 8\]"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (Image.new("F", (8, 8)), "no fixed range"),
        (torch.zeros(3, 8, 8), "not Tensor"),
        ("missing.jpg", r"missing\.jpg: No such file"),
    ],
)
def test_unusable_images_are_refused(detector, source, message):
    with pytest.raises(InputError, match=message):
        detector(source)


def test_an_absurd_size_is_refused_from_the_header(detector, tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"a\.png: .*3600000000 pixels.*limit"):
        detector(tmp_path / "a.png")


def test_a_50_megapixel_photo_is_reduced_and_answered_in_its_own_pixels():
    network, box = DarkBoxFinder(), (6000, 3000, 6900, 4100)
    assert_one_face(Detector(network, device="cpu")(dark_box((8660, 5774), box)), box, pixels=3)
    assert network.sizes_seen == [(3528, 2352), (480, 320)]


def test_a_thin_strip_is_reduced_too(detector):
    assert [view.shape for view in detector.prepare(Image.new("RGB", (10**6, 1))).views] == [(1, 16384, 3)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [(1, 1), (3, 50)])
def test_tiny_images(size, device):
    faces = Detector(WeaveFace(SMALL), threshold=0, device=device)(Image.new("RGB", size))
    assert len(faces) > 0
    assert ((faces.boxes >= 0) & (faces.boxes <= torch.tensor(size * 2))).all()


def test_multi_scale_sizes_and_mirrors():
    network, box = DarkBoxFinder(), (100, 20, 160, 90)
    assert_one_face(Detector(network, multi_scale=True, device="cpu")(dark_box((960, 128), box)), box, pixels=0.5)
    assert network.sizes_seen == [size for size in [(960, 128), (1920, 256), (2880, 384), (3840, 512)] for _ in "ab"]
    views = Detector(network, multi_scale=True).prepare(Image.new("RGB", (300, 400))).views
    assert [view.shape[1] for view in views] == [512, 1024, 1536, 2048]


@pytest.mark.parametrize(("side", "views"), [(20, 6), (60, 8), (110, 4)])
def test_multi_scale_keeps_each_scale_to_its_sizes(monkeypatch, side, views):
    voters = []
    monkeypatch.setattr("weaveface.detector.vote", lambda found: voters.extend(found) or vote(found))
    Detector(DarkBoxFinder(), multi_scale=True, device="cpu")(dark_box((960, 128), (0, 0, side, side)))
    assert sum(map(len, voters)) == views


def test_the_next_image_is_decoded_while_the_network_runs():
    network, decoding = DarkBoxFinder(), [threading.Event() for _ in range(5)]
    detector, seen = Detector(network, device="cpu"), []
    prepare = detector.prepare
    detector.prepare = lambda index: decoding[index].set() or prepare(dark_box(SIZE, BOX))
    network.register_forward_hook(lambda *_: seen.append((decoding[1].wait(30), decoding[2].is_set())))
    next(detector.stream(range(5)))
    assert seen == [(True, False)]


def random_faces(count, extent):
    low = extent * torch.rand(count, 2)
    return Faces(torch.cat([low, low + 20 + 10 * torch.rand(count, 2)], 1), torch.rand(count), torch.rand(count, 5, 2))


@pytest.mark.parametrize(("count", "extent"), [(0, 1), (5000, 100), (5000, 400), (5000, 5000)])
def test_suppression_equals_plain_nms(count, extent):
    faces = random_faces(count, extent)
    confident = faces[faces.scores > 0.02]
    expected = confident[nms(confident.boxes, confident.scores, 0.4)[:750]]
    assert torch.equal(suppress(faces, 0.02).boxes, expected.boxes)


def test_voting_equals_a_greedy_loop():
    faces = random_faces(200, 100)
    voted, left, index = vote([faces[:80], faces[:0], faces[80:]]), faces[faces.scores.argsort(descending=True)], 0
    while len(left):
        joins = box_iou(left.boxes[:1], left.boxes)[0] > 0.4
        group, left = left[joins], left[~joins]
        weights = group.scores / group.scores.sum()
        expected = (weights @ group.boxes, group.scores[0], (weights[:, None, None] * group.landmarks).sum(0))
        torch.testing.assert_close((voted.boxes[index], voted.scores[index], voted.landmarks[index]), expected)
        index += 1
    assert len(voted) == index < 200
    assert len(vote([faces[:0]])) == 0


def test_only_a_large_image_gets_a_view_for_close_ups():
    def sizes_seen(size, **options):
        network = DarkBoxFinder()
        faces = Detector(network, **options)(dark_box(size, (100, 100, 500, 500)))
        torch.testing.assert_close(faces.boxes, torch.tensor([[100.0, 100, 500, 500]]), atol=3, rtol=0)
        return network.sizes_seen

    assert sizes_seen((900, 600)) == [(900, 600)]
    assert sizes_seen((1280, 640)) == [(1280, 640), (640, 320)]
    assert sizes_seen((1280, 640), close_ups=False) == [(1280, 640)]


def test_a_close_up_replaces_its_parts_but_not_surer_faces():
    def faces(*rows):
        rows = torch.tensor(rows)
        return Faces(rows[:, :4], rows[:, 4], torch.zeros(len(rows), 5, 2))

    small = faces([100, 100, 200, 200, 0.4], [700, 700, 780, 780, 0.9], [900, 0, 950, 50, 0.3])
    assert with_close_ups(small, faces([0, 0, 800, 800, 0.8])).boxes[:, 0].tolist() == [700, 0, 900]
