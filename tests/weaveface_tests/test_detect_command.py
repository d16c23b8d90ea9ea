import json
from pathlib import Path

import pytest
from PIL import Image

from weaveface import evaluate
from weaveface_tests.helpers import DarkBoxFinder, dark_box, run

IMAGE = dark_box((120, 80), (20, 10, 50, 50))


@pytest.fixture
def detect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("weaveface.detector.load", lambda _: DarkBoxFinder())
    for name in ("in/a/x.png", "in/b/x.png", "in/b/[red]y.JPG"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        IMAGE.save(name)
    Path("in/notes.txt").write_text("not an image")
    Path("in/a/._x.png").write_text("left by macOS")
    return lambda *arguments: run("detect", *arguments, "--weights", "any", "--device", "cpu")


def test_folders_and_json(detect):
    result = detect("in", "in/a/x.png", "--json")
    records = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [record["image"] for record in records] == ["in/a/x.png", "in/b/[red]y.JPG", "in/b/x.png"]
    landmarks = [[27.5, 22], [42.5, 22], [35, 30], [29, 42], [41, 42]]
    face = {"box": [20, 10, 50, 50], "score": 0.8808, "landmarks": landmarks}
    assert records[0] == {"image": "in/a/x.png", "width": 120, "height": 80, "faces": [face]}


def test_bad_files_are_named_and_the_others_done(detect):
    Path("in/a/cut.png").write_bytes(Path("in/a/x.png").read_bytes()[:100])
    Path("empty").mkdir()
    result = detect("in/notes.txt", "missing.jpg", "empty", "in")
    assert result.exit_code == 1
    assert result.stdout.splitlines() == ["in/a/x.png: 1 face", "in/b/[red]y.JPG: 1 face", "in/b/x.png: 1 face"]
    named = [line.split(": ")[1] for line in result.stderr.splitlines()]
    assert named == ["empty", "in/notes.txt", "missing.jpg", "in/a/cut.png"]
    assert json.loads(detect("missing.jpg", "--json").stdout) == []


def test_drawings_overwrite_nothing(detect):
    original = Path("in/a/x.png").read_bytes()
    assert detect("in/a/x.png", "in/b/x.png", "--draw", "in/a").exit_code == 0
    assert Path("in/a/x.png").read_bytes() == original
    for name in ("x-2.png", "x-3.png"):
        with Image.open(f"in/a/{name}") as drawing:
            assert (drawing.getpixel((20, 30)), drawing.getpixel((35, 30))) == ((0, 255, 0), (255, 255, 0))


def test_a_folder_that_links_to_itself_is_searched_once(detect):
    Path("in/a/again").symlink_to("..")
    assert len(detect("in").stdout.splitlines()) == 3


def test_wider_files_ignore_the_threshold_and_can_be_scored(detect):
    assert detect("in/b", "--wider", "out", "--threshold", 0.95).stdout.count("0 faces") == 2
    assert Path("out/b/x.txt").read_text() == "x\n1\n20.00 10.00 30.00 40.00 0.880797\n"
    Path("label.txt").write_text("# b/x.png\n20 10 30 40\n# b/[red]y.JPG\n20 10 30 40\n")
    assert evaluate("out", "label.txt").curves["all"].ap == 100


def test_wider_files_overwrite_nothing(detect):
    IMAGE.save("in/a/x.jpg")
    assert "would both be written" in detect("in", "--wider", "out").stderr
    assert not Path("out").exists()
    Path("in/b/x.txt").write_text("mine")
    assert "already exists" in detect("in/b", "--wider", "in").stderr
    assert Path("in/b/x.txt").read_text() == "mine"


def test_missing_weights_are_not_replaced_by_the_included_ones(tmp_path):
    IMAGE.save(tmp_path / "x.png")
    result = run("detect", tmp_path / "x.png", "--weights", tmp_path / "none.safetensors")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "none.safetensors: No such file" in result.stderr
