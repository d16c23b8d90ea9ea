import json
import shutil

import numpy as np
import pytest
from PIL import Image

from weaveface import InputError
from weaveface.training.dataset import read_examples
from weaveface_tests.helpers import run

POINTS = [[20, 10], [60, 50], [30, 20], [50, 20], [40, 30], [30, 40], [50, 40]]
BOX, MARKS = "0.2 0.3 0.2 0.4", [f"{x / 200} {y / 100}" for x, y in POINTS[2:]]
KEYPOINTS = [value for point in POINTS[2:] for value in (*point, 2)]


@pytest.fixture
def photos(tmp_path):
    """The folder of a.jpg and b.PNG, in Ultralytics' layout."""
    for kind in ("images", "labels"):
        (tmp_path / kind / "train").mkdir(parents=True)
    for name in ("a.jpg", "b.PNG"):
        Image.new("RGB", (200, 100)).save(tmp_path / "images" / "train" / name)
    return tmp_path / "images" / "train"


def yolo(photos, text):
    (photos.parents[1] / "labels" / "train" / "a.txt").write_bytes(text.encode())
    return photos.parents[1] / "labels" / "train"


def coco(photos, *annotations, names=("face",), width=200):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": width}, {"id": 2, "file_name": "b.PNG"}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [{"image_id": 1, "category_id": 0, "bbox": [20, 10, 40, 40]} | each for each in annotations],
    }
    (photos / "faces.JSON").write_text(json.dumps(document))
    return photos / "faces.JSON"


def assert_faces(labels, landmarks, classes=()):
    (first, second), _ = read_examples(labels, classes=classes)
    assert (first.path.name, second.path.name, len(second.points)) == ("a.jpg", "b.PNG", 0)
    expected = [POINTS if has else [*POINTS[:2], *[[np.nan] * 2] * 5] for has in landmarks]
    np.testing.assert_allclose(first.points, expected, atol=1e-4)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").replace(" ", "\t")])
def test_yolo(photos, saved):
    rows = ["", " ".join(MARKS), " 2 ".join([*MARKS, ""]), "-1 " * 10, "0 " * 10, "0 " * 15]
    labels = yolo(photos, saved("".join(f"3 {BOX} {marks}\n" for marks in rows)))
    (labels / "classes.txt").write_text("face\n")
    assert_faces(labels, [False, True, True, False, False, False])


def test_yolo_labels_beside_their_images_and_below_a_root(photos, tmp_path):
    labels = yolo(photos, f"0 {BOX}\n1 0.5 0.5 1 1\n")
    assert_faces(tmp_path, [False], ["0"])
    (tmp_path / "labels" / "val").mkdir()
    with pytest.raises(InputError, match="held-out images too"):
        read_examples(tmp_path)
    shutil.move(labels / "a.txt", photos)
    assert_faces(photos, [False], ["0"])


def test_coco(photos):
    others = ({"iscrowd": 1}, {"category_id": 1, "keypoints": [0] * 51})
    labels = coco(photos, {}, {"keypoints": KEYPOINTS}, {"keypoints": [0] * 15}, *others, names=("Face", "person"))
    assert_faces(labels, [False, True, False])
    assert_faces(coco(photos, {}, {"category_id": 1}, names=("mask", "bare")), [False] * 2, ["mask", "bare"])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda photos: yolo(photos, "0 40 30 40 40\n"), "a.txt:1: expected 'class x y w h' in shares"),
        (lambda photos: yolo(photos, f"{BOX} 0\n"), "a.txt:1: expected 'class"),
        (lambda photos: yolo(photos, f"0 {BOX}\n1 {BOX}\n"), "classes 0, 1: say which are faces with --face-class"),
        (lambda photos: (yolo(photos, "") / "c.txt").touch() or yolo(photos, ""), "c.txt: no such image"),
        (lambda photos: yolo(photos, f"0 {BOX} {' '.join(MARKS[i] for i in (1, 0, 2, 4, 3))}"), "image's left"),
        (lambda photos: coco(photos, {}, {"category_id": 1}, names=("face", "masked face")), "say which are faces"),
        (lambda photos: coco(photos, {}, width=400), "a.jpg is 200x100 when upright, but was labelled at 400x100"),
        (lambda photos: coco(photos, {"keypoints": [1] * 51}), "keypoints must be five"),
        (lambda photos: coco(photos, {"bbox": [0.1, 0.1, 0.2, 0.4]}), "0.4] of a.jpg: the box has a negative size"),
    ],
)
def test_labels_that_cannot_be_trusted_are_refused(photos, tmp_path, write, message):
    assert message in run("train", write(photos), "--out", tmp_path / "run").stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("voc.xml", "<annotation>\n<object>\n"),
        ("faces.csv", "file,x,y,w,h\na.jpg,1,2,3,4\n"),
        ("a.txt", f"0 {BOX}\n"),
        ("data.yaml", "train: images/train\n"),
        ("labelme.json", '{"shapes": []}'),
        ("voc/a.xml", "<annotation>"),
    ],
)
def test_an_unknown_format_is_told_the_accepted_ones(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"RetinaFace.*WIDER FACE.*COCO.*YOLO"):
        read_examples(tmp_path / name.split("/")[0])
