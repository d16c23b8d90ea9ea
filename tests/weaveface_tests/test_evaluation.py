import shutil

import numpy as np
import pytest
from PIL import Image

from weaveface import InputError, evaluate
from weaveface.evaluation import afw, wider
from weaveface.evaluation.detections import Detections, read_detections
from weaveface.evaluation.matching import Truth
from weaveface_tests.helpers import run

PREDICTIONS = "a\n3\n100 100 20 20 0.8\n0 0 20 20 0.9\n50 50 20 20 0.7\n"
AP = 100 * (1 / 2 + 1 / 2 * 2 / 3)  # hit, miss, hit


def rounded(score):
    return [(round(curve.ap, 2), curve.faces) for curve in score.curves.values()]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "found" / "event").mkdir(parents=True)
    (tmp_path / "found" / "event" / "a.txt").write_text(PREDICTIONS)
    (tmp_path / "found" / "event" / "b.txt").write_text("b\n0\n")
    (tmp_path / "label.txt").write_text("# event/a.jpg\n0 0 20 20\n50 50 20 20\n# event/b.jpg\n")
    return tmp_path / "found", tmp_path / "label.txt"


def test_wider_face(shared):
    data = shared / "data" / "widerface"
    score = evaluate(data / "predictions_yolov7_tiny", data / "ground_truth")
    assert rounded(score) == [(93.25, 7_211), (91.28, 13_319), (82.97, 31_958)]


def test_wider_face_subset(shared, tmp_path):
    data = shared / "data" / "widerface"
    for image in (data / "val" / "images").glob("*/*.jpg"):
        shutil.copy(data / "predictions_yolov7_tiny" / image.parent.name / f"{image.stem}.txt", tmp_path)
    with pytest.raises(InputError, match=r"3,029 of 3,226 images.*--subset"):
        evaluate(tmp_path, data / "ground_truth")
    assert rounded(evaluate(tmp_path, data / "ground_truth", True)) == [(95.13, 412), (93.06, 801), (86.12, 2_033)]


@pytest.mark.parametrize(
    ("detections", "annotations", "expected", "unrefined"),
    [
        ("AFW_DPM.txt", "new_annotations_AFW.mat", (97.21, 473), 92.04),
        ("PASCAL_DPM.txt", "Annotations_Face_PASCALLayout_large_fixed.mat", (90.29, 1_341), 86.30),
    ],
)
def test_afw_and_pascal(shared, detections, annotations, expected, unrefined):
    detections, annotations = (shared / "data" / "afw_pascal" / name for name in (detections, annotations))
    assert rounded(evaluate(detections, annotations)) == [expected]
    curves = afw.curves(read_detections(detections), afw.read_truth(annotations), rounds=1)
    assert round(curves["all"].ap, 2) == unrefined


@pytest.mark.parametrize(("protocol", "expected"), [(wider, 50), (afw, 75)])
def test_ignored_faces_duplicates_and_small_detections(protocol, expected):
    faces = np.array([[0, 0, 40, 40], [100, 0, 140, 40], [200, 0, 240, 40]], float)
    boxes = np.array([[300, 0, 310, 10], faces[2], faces[0], faces[0], faces[0], faces[1]], float)
    boxes = boxes[[0, 1, 2, 3, 5]] if protocol is wider else boxes
    found = Detections(boxes, np.linspace(1, 0, len(boxes)), np.arange(len(boxes)))
    curves = protocol.curves({"a": found}, {"a": Truth(faces, {"all": np.array([True, True, False])})})
    assert curves["all"].ap == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [PREDICTIONS, "\ufeff" + PREDICTIONS.replace("\n", " \r\n\r\n"), PREDICTIONS.replace(" ", "\t").rstrip()],
    ids=["clean", "windows", "tabs"],
)
def test_unsorted_detections_however_saved(files, text):
    (files[0] / "event" / "a.txt").write_bytes(text.encode())
    assert evaluate(*files).curves["all"].ap == pytest.approx(AP)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a.txt: expected the image's name"),
        ("0 0 20 20 0.9\n0 0 20 20 0.9\n", "a.txt:2: expected the number of faces"),
        ("a\n2\n0 0 20 20 0.9\n", "a.txt:2: 2 detections are announced, but 1"),
        ("a\n1\n\n0 0 20 20\n", "a.txt:4: expected 'x y w h score'"),
        ("a\n1\n0 0 20 20 0,9\n", "a.txt:3: expected 'x y w h score'"),
        ("a\n1\n0 0 20 20 nan\n", "a.txt:3: expected 'x y w h score'"),
        ("a\n1\n0 0 -20 20 0.9\n", "a.txt:3: expected a box"),
    ],
)
def test_malformed_files_are_refused(files, text, message):
    (files[0] / "event" / "a.txt").write_text(text)
    result = run("evaluate", *files)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(("name", "message"), [("c.txt", "lacks 1 images"), ("a.TXT", "are for the same image")])
def test_unknown_and_repeated_images_are_refused(files, name, message):
    (files[0] / name).write_text("c\n0\n")
    with pytest.raises(InputError, match=message):
        evaluate(*files)


@pytest.mark.parametrize("content", [b"", b"not a MATLAB file" * 20])
def test_damaged_ground_truth_is_refused(files, tmp_path, content):
    (tmp_path / "truth.mat").write_bytes(content)
    with pytest.raises(InputError, match=r"truth\.mat is not an AFW"):
        evaluate(files[0], tmp_path / "truth.mat")


def test_finding_nothing_scores_zero(files):
    (files[0] / "event" / "a.txt").write_text("a\n0\n")
    assert evaluate(*files).curves["all"].ap == 0


def test_command_prints_and_plots_once(files, tmp_path):
    plot = tmp_path / "$plots$" / "[bold]pr.png"
    assert "AP  83.33  (2 faces)" in run("evaluate", *files, "--plot", plot).stdout
    with Image.open(plot) as image:
        assert image.format == "PNG"
    assert "[bold]pr.png already exists" in run("evaluate", *files, "--plot", plot).stderr
