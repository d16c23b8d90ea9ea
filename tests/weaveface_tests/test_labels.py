import numpy as np
import pytest

from weaveface import InputError
from weaveface.labels import read_labels
from weaveface.training.dataset import read_examples
from weaveface_tests.helpers import run

LANDMARKS = "-3 2 0.0 4 5 0.0 6 7 0.0 8 9 0.0 10 11 0.0 0.9"


def test_both_published_formats_give_the_same_boxes(shared):
    folder = shared / "data" / "widerface" / "train"
    retinaface, official = (read_labels(folder / name) for name in ("label.txt", "wider_face_train_bbx_gt.txt"))
    assert [image.name for image in retinaface] == [image.name for image in official]
    ours, theirs = (np.concatenate([image.points for image in each]) for each in (retinaface, official))
    assert (len(official), len(theirs), np.isfinite(ours).all((1, 2)).sum()) == (3_048, 62_794, 24_114)
    assert np.isnan(theirs[:, 2:]).all()
    np.testing.assert_array_equal(ours[ours[:, :2].any((1, 2)), :2], theirs[theirs[:, :2].any((1, 2)), :2])


def test_published_labels_are_accepted(shared):
    examples, strays = read_examples(shared / "data" / "widerface" / "train" / "label.txt")
    assert sum(len(example.points) for example in examples) == 62_794 - 10 - len(strays)
    assert len(strays) == 0


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "  \r\n\r\n").replace("/", "\\")])
def test_retinaface_format(tmp_path, saved):
    text = f"# a/b c.jpg\n1 2 3 4 {LANDMARKS}\n1 2 3 4 {'-1.0 ' * 16}\n1 2 3 4\n# empty.jpg\n"
    (tmp_path / "label.txt").write_bytes(saved(text).encode())
    first, second = read_labels(tmp_path / "label.txt")
    assert (first.name, second.name, second.points.shape) == ("a/b c.jpg", "empty.jpg", (0, 7, 2))
    assert first.points[0].ravel().tolist() == [1, 2, 4, 6, -3, 2, 4, 5, 6, 7, 8, 9, 10, 11]
    assert first.points[1:, :2].reshape(2, 4).tolist() == [[1, 2, 4, 6]] * 2
    assert np.isnan(first.points[1:, 2:]).all()


@pytest.mark.parametrize("placeholder", ["", "0 0 0 0 0 0 0 0 0 0 \n"])
def test_official_format(tmp_path, placeholder):
    (tmp_path / "gt.txt").write_text(f"none.jpg\n0\n{placeholder}one.jpg\n1\n1 2 3 4 0 0 0 0 0 0 \n")
    none, one = read_labels(tmp_path / "gt.txt")
    assert (len(none.points), one.points[:, :2].tolist()) == (0, [[[1, 2], [4, 6]]])


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("# toys/0.png\n1 2 3\n\n1 2 3 x\n", ["label.txt:2: expected 'x y w h'", "label.txt:4: expected"]),
        ("# toys/0.png\n1 2 3 inf\n", ["label.txt:2: expected"]),
        ("# toys/0.png\n# toys/0.png\n", ["label.txt:2: toys/0.png is already on line 1"]),
        ("# toys/0.png\n1 2 3 4\n# toys/9.png\n", ["label.txt:3: ", "9.png: No such file"]),
        ("# toys/0.png\n0.5 0.5 0.1 0.1\n9 9 -3 4\n", ["label.txt:2: the box", "label.txt:3: the box"]),
        ("# toys/0.png\n500 2 3 4\n", ["label.txt:2: the box lies outside its 200x260 image"]),
        ("toys/0.png\n2\n1 2 3 4\n", ["label.txt:2: 2 faces are announced"]),
        ("a.png\n0\ntoys/0.png\n1 2 3 4\n", ["label.txt:4: expected the number of faces"]),
        ("# toys/0.png\n0 0 0 0\n", ["no face to learn from"]),
        ("\n", ["is empty"]),
    ],
)
def test_bad_labels_stop_training_before_it_starts(toy_labels, tmp_path, text, messages):
    toy_labels.write_text(text)
    result = run("train", toy_labels, "--out", tmp_path / "run")
    assert (result.exit_code, (tmp_path / "run").exists()) == (1, False)
    assert [message for message in messages if message not in result.stderr] == []


def test_empty_and_rare_stray_boxes_are_dropped(toy_labels):
    toy_labels.write_text("# toys/0.png\n500 2 3 4\n5 5 0 9\n" + "1 2 3 4\n" * 100)
    (example,), (stray,) = read_examples(toy_labels)
    assert len(example.points) == 100
    assert "label.txt:2: the box lies outside" in stray


def test_other_encodings_and_huge_files_are_refused(tmp_path):
    (tmp_path / "label.txt").write_text("# a.jpg\n", encoding="utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_labels(tmp_path / "label.txt")
    with (tmp_path / "label.txt").open("wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(InputError, match="256 MiB"):
        read_labels(tmp_path / "label.txt")
