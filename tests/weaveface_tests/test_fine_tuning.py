import json

import matplotlib.cbook
import numpy as np
import pytest
import torch
from PIL import Image

from weaveface import Detector, Recipe, WeaveFace, load, save
from weaveface.training.checkpoint import FIRST_INCLUDED_WEIGHTS, RunState, read_checkpoint, save_checkpoint
from weaveface.training.dataset import read_examples
from weaveface.training.landmarks import with_predicted_landmarks
from weaveface.training.loop import WEIGHTS
from weaveface_tests.helpers import SMALL, SMALL_OPTIONS, run

PORTRAIT = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
BRIEFLY = ("--epochs", "1", "--batch-size", "4", "--size", "72", "--cpu", "--cache")


@pytest.fixture
def boxes_only(tmp_path):
    """The portrait at half its size, with a box on its face and one on the uniform."""
    (tmp_path / "images").mkdir()
    with Image.open(PORTRAIT) as portrait:
        portrait.reduce(2).save(tmp_path / "images" / "portrait.png")
    (tmp_path / "boxes.txt").write_text("# portrait.png\n87 61 88 106\n10 250 40 40\n")
    return tmp_path / "boxes.txt"


def test_the_start_gives_its_landmarks_to_the_boxes_in_which_it_sees_a_face(boxes_only):
    (example,) = with_predicted_landmarks(read_examples(boxes_only)[0], load())
    assert np.abs(example.points[0, 2:] - Detector()(example.path).landmarks[0].numpy()).max() < 6
    assert np.isnan(example.points[1, 2:]).all()


def test_tuning_on_one_photos_box_keeps_the_norms_the_landmarks_and_other_faces(boxes_only, tmp_path):
    boxes_only.write_text("# portrait.png\n87 61 88 106\n")
    options = ("--start-from", "paper", "--size", "144", "--epochs", "40", "--cpu", "--cache")
    assert run("train", boxes_only, *options, "--out", tmp_path / "run").exit_code == 0
    before, after = load("paper"), load(tmp_path / "run" / WEIGHTS)
    torch.testing.assert_close(dict(after.named_buffers()), dict(before.named_buffers()), rtol=0, atol=0)
    assert not torch.equal(after.heads[0].weight, before.heads[0].weight)
    assert json.loads((tmp_path / "run" / "history.json").read_text())["loss"][-1]["landmarks"] > 0
    known, found = (Detector(network)(PORTRAIT) for network in (before, after))
    assert (after.config.landmarks, len(found)) == (True, 1)
    assert (found.landmarks - known.landmarks).norm(dim=2).mean() < 8


def test_a_network_is_marked_until_it_has_seen_landmarks(boxes_only, toy_labels, tmp_path):
    def train(labels, name, *options):
        assert run("train", labels, *BRIEFLY, *options, "--out", tmp_path / name).exit_code == 0
        return load(tmp_path / name / WEIGHTS).config.landmarks

    start = ("--start-from", tmp_path / "boxes" / WEIGHTS)
    assert [train(boxes_only, "boxes", *SMALL_OPTIONS) for _ in ("first", "again")] == [False, False]
    assert (train(boxes_only, "tuned", *start), train(toy_labels, "taught", *start)) == (False, True)


def test_tuning_needs_a_start(toy_labels, tmp_path):
    assert "give --start-from" in run("train", toy_labels, "--recipe", "tune", "--out", tmp_path).stderr
    assert "neither a file nor the name" in run("train", toy_labels, "--start-from", "slimm", "--out", tmp_path).stderr
    save(WeaveFace(SMALL), tmp_path / "slimm")
    assert load(tmp_path / "slimm").config == SMALL


def test_a_run_that_began_with_the_first_included_weights_resumes(tmp_path):
    network, state = WeaveFace(SMALL), RunState("labels", FIRST_INCLUDED_WEIGHTS, step=7)
    save_checkpoint(tmp_path / "checkpoint", network, torch.optim.AdamW(network.parameters()), Recipe(), state)
    assert read_checkpoint(tmp_path / "checkpoint", SMALL, Recipe(), "labels", "today's").state == state
