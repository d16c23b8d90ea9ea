"""The studies' arithmetic, batches and resuming. Their results are in benchmarks/results."""

import pytest
import torch
from torch import nn
from torchvision.ops import masks_to_boxes

from benchmarks.studies import lockstep
from benchmarks.studies.augment import apply_changes, draw_changes
from benchmarks.studies.faces import Forgetful
from benchmarks.studies.hit_uav import AdamWLearner
from benchmarks.studies.report import Results
from benchmarks.studies.study import Study, Variant, with_short_run
from weave_fusion import WMF2


def test_differences_pair_seeds_and_equal_time_gives_the_baseline_the_steps_that_fit():
    aps = {"a": (10, 20), "b": (13, 21), "a, short": (6, 18)}
    runs = [
        {"variant": name, "seed": seed, "steps": 50 if "short" in name else 100, "scores": {"AP": ap}}
        for name, each in aps.items()
        for seed, ap in enumerate(each)
    ]
    results = Results(runs, {"a": {"step": 1.0}, "b": {"step": 2**0.5}}, "")
    assert results.gains("b", "a") == [3, 1]
    assert results.gains("b", "a", equal_time=True) == pytest.approx([1, 0])
    results.milliseconds["b"]["step"] = 2**-0.5
    assert results.gains("b", "a", equal_time=True) == pytest.approx([5, 2])
    assert results.table(aps)[1]["AP less a's"] == "+2.0 ± 1.4"


def test_a_box_follows_its_pixels():
    images, objects = torch.zeros(16, 1, 100, 100), torch.tensor([[0.3, 0.4, 0.4, 0.6, 2], [0.4, 0.4, 0.6, 0.6, -1]])
    images[..., 40:60, 30:40] = 1
    inverse, gain, seen = draw_changes(objects.expand(16, 2, 5))
    boxes, classes = torch.cat(seen).split(4, 1)
    assert classes.tolist() == [[2]] * 16
    found = masks_to_boxes(apply_changes(images, inverse, gain)[:, 0] > gain[..., None] / 2)
    torch.testing.assert_close(found + torch.tensor([0, 0, 1, 1]), 100 * boxes, rtol=0, atol=1)


def test_only_the_control_forgets():
    x1, x2 = torch.randn(2, 1, 8, 12, 12)
    far = x1.index_add(2, torch.tensor([0]), torch.ones(1, 8, 1, 12))
    for node, remembers in ((WMF2(8).eval(), True), (Forgetful(8).eval(), False)):
        assert torch.equal(node(x1, x2)[:, :, -2:], node(far, x2)[:, :, -2:]) != remembers


class Squares(AdamWLearner):
    def forward(self, x):
        return self.detector(x)

    def loss(self, outputs, targets):
        return (outputs - targets).square().mean()


class Toy(Study):
    variants = with_short_run({"a": Variant({})})
    fails_at = None

    def detector(self, variant):
        return nn.Linear(3, 3)

    def learner(self, variant, device):
        return Squares(self.detector(variant), 0.1)

    def batches(self, seed, step, device, workers):
        while step != self.fails_at:
            yield (x := torch.arange(3.0).add(step).sin(),), 2 * x
            step += 1
        raise KeyboardInterrupt

    def score(self, detector, device):
        raise NotImplementedError


def test_a_resumed_study_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    def train(folder, fails_at=None, steps=8):
        (study := Toy(tmp_path, tmp_path / folder)).folder.mkdir(exist_ok=True)
        study.fails_at = fails_at
        lockstep.train(study, list(study.variants), 0, lockstep.Budget(steps, None), torch.device("cpu"), 0)
        saved = [lockstep.read_checkpoint(lockstep.checkpoint_of(study, name, 0)) for name in study.variants]
        assert [header["steps"] for _, header in saved] == [8, 4]
        return [groups for groups, _ in saved]

    monkeypatch.setattr(lockstep, "SAVE_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train("broken", fails_at=3)
    torch.testing.assert_close(train("broken"), train("whole"), rtol=0, atol=0)
    with pytest.raises(ValueError, match="has the budget"):
        train("whole", steps=9)
