import struct
import threading
import zlib
from dataclasses import replace
from io import BytesIO
from itertools import pairwise
from types import SimpleNamespace

import matplotlib.cbook
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw
from torchvision.ops import box_iou, nms

from weaveface import Detector, Faces, InputError, WeaveFace
from weaveface.crops import FIVE_POINTS
from weaveface.faces import suppress, vote, with_close_ups
from weaveface.images import read_image, read_size
from weaveface.tiles import LONGEST_SIDE, MARGIN, MOST_PIXELS, plan_tiles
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


def encoded(image, kind="PNG"):
    image.save(content := BytesIO(), kind)
    return content


def test_every_kind_of_source_gives_the_same_pixels():
    rgb = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    file, tensor = encoded(Image.fromarray(rgb)), torch.from_numpy(rgb)
    pipe = SimpleNamespace(read=file.getvalue)
    files = [file, pipe, file.getvalue(), bytearray(file.getvalue()), file.getbuffer(), Image.fromarray(rgb)]
    planes = tensor.permute(2, 0, 1)
    opaque = np.dstack([rgb, np.full((8, 12), 255, np.uint8)])
    pixels = [rgb / 255, opaque, planes.numpy(), tensor, planes, (planes / 255).half().requires_grad_()]
    for source in files + pixels:
        assert np.array_equal(read_image(source), rgb)
    for source in files:
        assert np.array_equal(read_image(source, bgr=True), rgb)
    for source in pixels:
        assert np.array_equal(read_image(source, bgr=True), rgb[..., ::-1])
    for grey in (rgb[..., 0], rgb[..., :1], planes[:1]):
        assert np.array_equal(read_image(grey, bgr=True), rgb[..., [0, 0, 0]])
    assert read_image(torch.zeros(3, 9, 4)).size == (4, 9)
    assert read_image(np.zeros((3, 9, 4))).size == (9, 3)
    assert not file.closed


def test_the_network_sees_an_opencv_frame_as_it_does_the_photo():
    network, rgb, seen = DarkBoxFinder(), np.full((8, 8, 3), (200, 100, 0), np.uint8), []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, :, 0, 0].tolist()))
    Detector(network)(rgb)
    Detector(network, bgr=True)(rgb[..., ::-1])
    assert seen == 2 * [[-104, -17, 77]]


def test_lists_and_batches_give_lists(detector):
    boxes = [BOX, (60, 30, 100, 70), (0, 0, 20, 30)]
    batch = np.stack([dark_box(SIZE, box) for box in boxes])
    mixed = [encoded(Image.fromarray(batch[0])), batch[1], Image.fromarray(batch[2])]
    for images in (mixed, tuple(mixed), batch, torch.from_numpy(batch).permute(0, 3, 1, 2) / 255):
        for faces, box in zip(detector(images), boxes, strict=True):
            assert_one_face(faces, box)
    assert detector([]) == detector(batch[:0]) == []
    for one in ("photo.jpg", batch[0]):
        with pytest.raises(InputError, match="many images"):
            next(detector.stream(one))


@pytest.mark.parametrize("kind", ["array", "grey", "tensor", "image", "file", "path"])
def test_a_stream_that_refills_one_buffer_gives_each_frame_its_own_faces(detector, tmp_path, kind):
    boxes = [(10 * index, 10, 10 * index + 30, 50) for index in range(6)]
    array, grey = np.zeros((80, 120, 3), np.uint8), np.zeros((80, 120), np.uint8)
    image, file, path = Image.new("RGB", SIZE), BytesIO(), tmp_path / "frame.bmp"
    buffer = {"array": array, "grey": grey, "tensor": torch.from_numpy(array), "image": image, "file": file}

    def frames():
        for box in boxes:
            image.paste(dark_box(SIZE, box))
            array[:], grey[:] = image, image.convert("L")
            file.seek(0)
            image.save(file, "BMP")
            image.save(path)
            yield buffer.get(kind, path)

    for (picture, faces), box in zip(list(detector.stream(frames())), boxes, strict=True):
        assert_one_face(faces, box)
        assert picture == dark_box(SIZE, box)


def test_heic_is_read_upright(detector, tmp_path):
    import pillow_heif

    exif, path = Image.Exif(), tmp_path / "IMG_1.HEIC"
    exif[ExifTags.Base.Orientation] = 6
    stored = dark_box(SIZE, BOX).transpose(Image.Transpose.ROTATE_90)
    pillow_heif.from_pillow(stored).save(path, exif=exif.tobytes())
    assert read_size(path) == SIZE
    for source in (path, path.read_bytes()):
        assert_one_face(detector(source), BOX)
    with pytest.raises(InputError, match="the given bytes: "):
        detector(path.read_bytes()[:-200])


def test_frames_that_are_not_read_are_named(detector, tmp_path):
    dark_box(SIZE, BOX).save(tmp_path / "pages.tif", save_all=True, append_images=[Image.new("RGB", SIZE)])
    with pytest.warns(UserWarning, match=r"pages\.tif has several frames"):
        assert_one_face(detector(tmp_path / "pages.tif"), BOX)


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
        (np.full((8, 8, 3), 255.0), "from 0 to 1, not from 255"),
        (torch.full((3, 8, 8), -2.0), "not from -2"),
        (torch.full((3, 8, 8), torch.nan), "not from nan"),
        (np.zeros((8, 8, 3), int), "must be uint8"),
        (np.zeros((8, 8, 8), np.uint8), r"not \[8, 8, 8\]"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (Image.new("F", (8, 8)), "no fixed range"),
        (None, "not NoneType"),
        (b"text", "not an image in a supported format"),
        ([np.zeros((8, 8)), b""], "image 1: "),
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


class DotFinder(torch.nn.Module):
    """Stands in for `Candidates`: each black pixel is the centre of a face of 20 pixels."""

    def __init__(self):
        super().__init__()
        self.sizes_seen = []

    def forward(self, rgb):
        self.sizes_seen.append(rgb.shape[1:3])
        centres = (rgb[0, ..., 0] == 0).nonzero().flip(1).float()[None]
        boxes = torch.cat([centres - 10, centres + 10], 2)
        return boxes, torch.full(centres.shape[:2], 0.9), centres[:, :, None].repeat(1, 1, 5, 1)


def test_every_face_of_a_large_crowd_is_found_once_at_full_resolution():
    detector, pixels = Detector(DarkBoxFinder(), close_ups=False), np.full((3000, 6000), 255, np.uint8)
    detector._run = network = DotFinder()
    pixels[12:-12:31, 12:-12:29] = 0
    faces = detector(pixels)
    assert sorted(faces.centres.tolist()) == np.argwhere(pixels.T == 0).tolist()
    assert torch.equal(faces.landmarks[:, 0], faces.centres)
    assert len(faces) > 19_000
    assert network.sizes_seen == [(3000, 2368), (3000, 2368), (3000, 2288)]


@pytest.mark.parametrize("left", [500, 790, 900, 1000, 1270, 1500])
def test_a_face_that_a_tile_cuts_is_found_once_and_whole(monkeypatch, left):
    monkeypatch.setattr("weaveface.tiles.LONGEST_SIDE", 1300)
    network, box = DarkBoxFinder(), (left, 10, left + 400, 90)
    assert_one_face(Detector(network)(dark_box((2048, 100), box)), box, pixels=0.01)
    assert network.sizes_seen == 2 * [(1280, 100)]


@pytest.mark.parametrize("size", [(1, 1), (2160, 3840), (3024, 4032), (2881, 2881), (13377, 13377), (1, 10**6)])
def test_tiles_are_bounded_and_cover_the_image_with_margins(size):
    tiles = plan_tiles(*size)
    sides = np.array([[span.pixels.stop - span.pixels.start for span in tile] for tile in tiles])
    assert sides.prod(1).max() <= MOST_PIXELS
    assert sides.max() <= LONGEST_SIDE
    assert sides.prod(1).sum() < 1.5 * np.prod(size)
    for axis, length in enumerate(size):
        edges = sorted({(tile[axis].pixels.start, tile[axis].pixels.stop) for tile in tiles})
        assert (edges[0][0], edges[-1][1]) == (0, length)
        assert all(stop - start == 2 * MARGIN for (_, stop), (start, _) in pairwise(edges))


def test_a_photo_is_reduced_if_asked_and_answered_in_its_own_pixels():
    network, box = DarkBoxFinder(), (600, 300, 690, 410)
    assert_one_face(Detector(network, max_megapixels=0.12)(dark_box((800, 600), box)), box, pixels=1)
    assert network.sizes_seen == [(400, 300)]


@pytest.mark.gpu
def test_a_gpu_finds_the_same_faces_in_tiles(monkeypatch):
    monkeypatch.setattr("weaveface.tiles.MOST_PIXELS", 10**6)
    portrait = np.asarray(read_image(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    crowd = torch.from_numpy(np.tile(portrait[::3, ::3], (6, 9, 1)))
    for options in ({}, {"multi_scale": True, "max_megapixels": 1}):
        found, expected = (Detector(device=device, **options)(crowd.to(device)) for device in ("cuda", "cpu"))
        assert len(found) == len(expected) == 54
        assert box_iou(found.boxes, expected.boxes).amax(1).min() > 0.9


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
    expected = confident[nms(confident.boxes, confident.scores, 0.4)]
    assert torch.equal(suppress(faces, 0.02).boxes, expected.boxes)


def test_suppression_of_mixed_sizes_and_tied_scores():
    faces = random_faces(4000, 1000)
    faces.boxes[:, 2:] += 600 * torch.rand(4000, 1) ** 4
    expected = faces.boxes[nms(faces.boxes, -torch.arange(4000.0), 0.4)]
    assert torch.equal(suppress(replace(faces, scores=torch.ones(4000)), 0).boxes, expected)


@pytest.mark.parametrize(("count", "extent"), [(200, 100), (900, 200)])
def test_voting_equals_a_greedy_loop(count, extent):
    faces = random_faces(count, extent)
    voted, left, index = vote([faces[:80], faces[:0], faces[80:]]), faces[faces.scores.argsort(descending=True)], 0
    while len(left):
        joins = box_iou(left.boxes[:1], left.boxes)[0] > 0.4
        group, left = left[joins], left[~joins]
        weights = group.scores / group.scores.sum()
        expected = (weights @ group.boxes, group.scores[0], (weights[:, None, None] * group.landmarks).sum(0))
        torch.testing.assert_close((voted.boxes[index], voted.scores[index], voted.landmarks[index]), expected)
        index += 1
    assert len(voted) == index < count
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
    assert sizes_seen((2000, 2000)) == [(2000, 2000), (800, 800), (320, 320)]


def test_a_close_up_replaces_its_parts_but_not_surer_faces():
    def faces(*rows):
        rows = torch.tensor(rows)
        return Faces(rows[:, :4], rows[:, 4], torch.zeros(len(rows), 5, 2))

    small = faces([100, 100, 200, 200, 0.4], [700, 700, 780, 780, 0.9], [900, 0, 950, 50, 0.3])
    assert with_close_ups(small, faces([0, 0, 800, 800, 0.8])).boxes[:, 0].tolist() == [700, 0, 900]


@pytest.mark.parametrize("multi_scale", [False, True])
def test_a_network_that_never_saw_landmarks_gives_none(multi_scale):
    network, image = DarkBoxFinder(), dark_box((960, 128), BOX)
    network.config = replace(network.config, landmarks=False)
    faces = Detector(network, multi_scale=multi_scale, max_megapixels=0.2)(image)
    assert (faces.landmarks.shape, faces.has_landmarks) == ((1, 0, 2), False)
    torch.testing.assert_close(faces.boxes, torch.tensor([BOX]).float(), atol=1, rtol=0)
    with pytest.raises(InputError, match="no landmarks to align"):
        faces.crops(image)


@pytest.mark.parametrize(("side", "angle"), [(112, 0), (90, 0.5), (500, -2.5)])
def test_crops_put_the_landmarks_in_their_places(side, angle):
    places = torch.tensor(FIVE_POINTS)
    turn = torch.tensor([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]).float()
    landmarks, image = (places - 0.5) * side @ turn + torch.tensor([400, 350]), Image.new("RGB", (800, 700))
    for index, point in enumerate(landmarks.tolist()):
        ImageDraw.Draw(image).circle(point, side / 25, fill=(50 * index + 50, 0, 0))
    faces = Faces(torch.zeros(1, 4), torch.ones(1), landmarks[None])
    (crop,) = faces.crops(np.asarray(image)[..., ::-1], bgr=True)
    assert crop.size == (112, 112)
    for index, place in enumerate(112 * places):
        dot = np.argwhere(np.asarray(crop)[..., 0] == 50 * index + 50)[:, ::-1] + 0.5
        assert np.median(dot, 0) == pytest.approx(place.numpy(), abs=1.5)
    assert faces[0].crops(image) == [crop]
    assert faces[:0].crops(image) == []


def test_a_plain_crop_is_the_square_around_the_box_and_is_smoothed():
    stripes = np.tile(np.array([0, 200], np.uint8), (200, 100))
    faces = Faces(torch.tensor([[10.0, 20, 30, 60], [60, 0, 140, 160]]), torch.ones(2), torch.zeros(2, 0, 2))
    small, large = faces.crops(stripes, size=40, aligned=False)
    assert np.array_equal(small.convert("L"), stripes[20:60, :40])
    assert (np.asarray(large) == 100).all()
