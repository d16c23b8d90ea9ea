import errno
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from PIL import Image

from weaveface import Faces, InputError, WeaveFace, evaluate
from weaveface.export import export_onnx
from weaveface.files import write_atomically, write_new
from weaveface_tests.helpers import SMALL, DarkBoxFinder, dark_box, run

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


def test_every_picture_in_a_folder_is_read_or_named(detect):
    import pillow_heif

    Path("all").mkdir()
    formats = {"JPEG": "a.jpe b.JFIF c.jpg_large d", "PNG": "e.apng", "DIB": "f.dib", "PPM": "g.pnm", "TIFF": "x.NEF"}
    for kind, names in formats.items():
        for name in names.split():
            IMAGE.save(f"all/{name}", kind)
    pillow_heif.from_pillow(IMAGE).save("all/h.HEIC")
    for name in ("y.MOV", "z.jxl", "notes.txt", "README"):
        Path("all", name).write_text("something")
    result = detect("all", "--draw", "out")
    assert [line.split(",")[0][4] + line.split(",")[0][-8:] for line in result.stdout.splitlines()] == [
        f"{letter}: 1 face" for letter in "abcdefgh"
    ]
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == ["all/x.NEF", "all/y.MOV", "all/z.jxl"]
    assert result.exit_code == 1
    assert Path("out/h.jpg").exists()


@pytest.mark.parametrize("folder", ["in", "in/drawn"])
def test_drawings_are_never_read_as_input(detect, folder):
    for _ in range(2):
        result = detect("in", "--draw", folder, "--json")
        records = json.loads(result.stdout)
        assert (result.exit_code, len(records)) == (0, 3)
    assert len(detect("in").stdout.splitlines()) == 3
    result = detect(*(record["drawing"] for record in records))
    assert (result.exit_code, result.stdout, result.stderr.count("own drawings")) == (1, "", 3)


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace"])
def test_a_failed_write_is_named_and_leaves_nothing(detect, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(step, fail)
    for option, name in (("--draw", "out/x.png"), ("--wider", "out/a/x.txt")):
        result = detect("in/a", option, "out")
        assert (result.exit_code, result.stderr) == (1, f"error: {name}: No space left on device\n")
    with pytest.raises(OSError, match=r"in/notes\.txt"):
        write_atomically(Path("in/notes.txt"), b"new")
    assert Path("in/notes.txt").read_text() == "not an image"
    assert [*Path("out").rglob("*"), *Path("in").glob(".*")] == [Path("out/a")]


def test_a_new_file_may_have_the_longest_name_and_replaces_none(tmp_path):
    write_new(path := tmp_path / ("n" * 255), b"first")
    with pytest.raises(FileExistsError):
        write_new(path, b"second")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"first"]


def test_only_the_benchmarks_files_are_capped(detect, monkeypatch):
    crowd = Faces(torch.tensor([0.0, 0, 9, 9]).repeat(1200, 1), torch.linspace(1, 0.6, 1200), torch.zeros(1200, 5, 2))
    monkeypatch.setattr("weaveface.detector.Detector.find", lambda *_: crowd)
    assert detect("in/a", "--wider", "out").stdout == "in/a/x.png: 1200 faces\n"
    lines = Path("out/a/x.txt").read_text().splitlines()
    assert (lines[1], len(lines), lines[2][-8:]) == ("750", 752, "1.000000")


def test_no_output_has_landmarks_if_the_network_never_saw_any(detect, monkeypatch):
    network = DarkBoxFinder()
    network.config = replace(SMALL, fusion="sum", scans=2, landmarks=False)
    monkeypatch.setattr("weaveface.detector.load", lambda _: network)
    (record,) = json.loads(detect("in/a", "--json", "--draw", "out").stdout)
    assert record["faces"] == [{"box": [20, 10, 50, 50], "score": 0.8808, "landmarks": []}]
    with Image.open("out/x.png") as drawing:
        assert (drawing.getpixel((20, 30)), drawing.getpixel((35, 30))) == ((0, 255, 0), (60, 60, 60))
    monkeypatch.setattr("weaveface.export.TRACED_SHAPE", (2, 64, 96, 3))
    export_onnx(WeaveFace(network.config), Path("boxes.onnx"))
    assert [output.name for output in onnxruntime.InferenceSession("boxes.onnx").get_outputs()] == ["boxes", "scores"]


@pytest.mark.parametrize("name", ["paper", "./paper"])
@pytest.mark.parametrize("command", ["detect in", "export w.onnx", "summary", "reach in"])
def test_weights_reach_load_as_they_were_typed(detect, monkeypatch, command, name):
    def load(weights):
        raise InputError(repr(weights))

    for module in ("detector", "weights"):
        monkeypatch.setattr(f"weaveface.{module}.load", load)
    assert f"error: {name!r}" in run(*command.split(), "--weights", name).stderr


def test_detection_loads_none_of_the_libraries_that_are_slow_to_import(tmp_path):
    IMAGE.save(tmp_path / "x.jpg")
    command = [sys.executable, "-X", "importtime", "-m", "weaveface", "detect", tmp_path / "x.jpg", "--device", "cpu"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "torch" in imported
    assert not imported & {"torchvision", "torch._dynamo", "sympy", "timm", "accelerate", "matplotlib"}
