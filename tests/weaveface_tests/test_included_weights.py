import matplotlib.cbook
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import weaveface
from helpers import slow
from weaveface.faces import Faces, suppress
from weaveface.model.network import Candidates
from weaveface.settings import DEFAULT_THRESHOLD
from weaveface.weights import INCLUDED
from weaveface_tests.helpers import relative_error, run

PORTRAIT = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
# Model-labelled, from the picture.
FACE = torch.tensor([[174.0, 122.0, 350.0, 335.0]])
LANDMARKS = torch.tensor([[223.0, 192.0], [305.0, 188.0], [267.0, 232.0], [230.0, 277.0], [300.0, 274.0]])


@pytest.fixture(scope="module")
def three_sizes():
    """The portrait at full size, a third and an eighth, and where its face is."""
    canvas, boxes = Image.new("RGB", (780, 600), "grey"), []
    with Image.open(PORTRAIT) as portrait:
        for divisor, corner in ((1, (0, 0)), (3, (560, 40)), (8, (600, 400))):
            canvas.paste(portrait.reduce(divisor), corner)
            boxes.append(FACE / divisor + torch.tensor(corner * 2))
    return canvas, torch.cat(boxes)


@pytest.mark.parametrize("name", INCLUDED)
def test_folded_norms_find_the_same_face(name):
    folded, plain = (weaveface.Detector(weights)(PORTRAIT) for weights in (name, weaveface.load(name)))
    assert len(folded) == 1
    torch.testing.assert_close(vars(folded), vars(plain), rtol=1e-5, atol=1e-3)


def test_slim_finds_a_face_at_three_sizes(three_sizes):
    faces, boxes = weaveface.Detector("slim")(three_sizes[0]), three_sizes[1]
    overlaps, nearest = box_iou(boxes, faces.boxes).max(1)
    assert len(faces) == 3
    assert overlaps.min() > 0.6
    assert (faces.landmarks[nearest[0]] - LANDMARKS).norm(dim=1).mean() < 0.1 * faces.sizes[nearest[0]].mean()


def test_the_default_detector_finds_a_real_face_and_its_landmarks():
    faces = weaveface.Detector()(PORTRAIT)
    assert len(faces) == 1
    assert box_iou(faces.boxes, FACE) > 0.7
    assert (faces.landmarks[0] - LANDMARKS).norm(dim=1).mean() < 15


@pytest.mark.parametrize("zoom", [2, 6])
def test_a_close_up_is_one_face(zoom):
    with Image.open(PORTRAIT) as portrait:
        faces = weaveface.Detector()(portrait.resize((zoom * portrait.width, zoom * portrait.height)))
    assert len(faces) == 1
    assert box_iou(faces.boxes, zoom * FACE) > 0.7


def test_the_command_needs_only_a_photo(three_sizes, tmp_path):
    three_sizes[0].save(tmp_path / "photo.jpg", quality=90)
    assert "photo.jpg: 3 faces, drawn in" in run("detect", tmp_path / "photo.jpg", "--draw", tmp_path / "out").stdout
    assert (tmp_path / "out" / "photo.jpg").exists()


@pytest.mark.parametrize("colour", ["black", "white", "tan"])
def test_a_blank_picture_has_no_faces(colour):
    assert len(weaveface.Detector()(Image.new("RGB", (640, 480), colour))) == 0


@pytest.mark.parametrize("name", [slow("paper"), "slim"])
def test_the_export_finds_the_same_faces_with_standard_operators(name, three_sizes, tmp_path):
    assert run("export", tmp_path / "w.onnx", "--weights", name).exit_code == 0
    assert "already exists" in run("export", tmp_path / "w.onnx").stderr
    assert {node.domain for node in onnx.load(tmp_path / "w.onnx").graph.node} == {""}
    assert weaveface.__path__[0].encode() not in (tmp_path / "w.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "w.onnx")

    def exported(rgb):
        return [torch.from_numpy(x) for x in session.run(["boxes", "scores", "landmarks"], {"image": rgb.numpy()})]

    (photo, boxes), detector = three_sizes, weaveface.Detector(name, device="cpu")
    found = suppress(Faces(*exported(detector.prepare(photo).views[0][None]))[0], DEFAULT_THRESHOLD)
    torch.testing.assert_close(vars(found), vars(detector(photo)), rtol=1e-4, atol=1e-3)
    assert len(found) == 3
    assert box_iou(boxes, found.boxes).amax(1).min() > 0.6
    for shape in [(1, 1, 1, 3), (2, 97, 250, 3)]:
        rgb = torch.randint(256, shape, dtype=torch.uint8)
        for actual, expected in zip(exported(rgb), Candidates(weaveface.load(name))(rgb), strict=True):
            assert relative_error(actual, expected) < 1e-4
