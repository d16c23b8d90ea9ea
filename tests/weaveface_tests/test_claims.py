"""The tools that test the paper's claims."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

import weaveface
from weave_fusion import SS2D
from weaveface.reach import Reach, influence_by_distance
from weaveface.training.ablation import tabulate
from weaveface_tests.helpers import SMALL, run


def test_the_table_pairs_differences_by_seed():
    wmf = [{"easy": 80, "hard": 60}, {"easy": 84, "hard": 64}, {"easy": 88, "hard": 68}]
    table = tabulate({"wmf": wmf, "sum": [{"easy": 79, "hard": 59}, {"easy": 81, "hard": 61}], "one-scan": wmf[2:]})
    assert table.splitlines()[2:] == [
        "| wmf | 3 | 84.0 ± 4.0 | 64.0 ± 4.0 | 74.0 ± 4.0 |  |",
        "| sum | 2 | 80.0 ± 1.4 | 60.0 ± 1.4 | 70.0 ± 1.4 | -2.0 ± 1.4 |",
        "| one-scan | 1 | 88.0 | 68.0 | 78.0 | +8.0 |",
    ]


@pytest.mark.slow
def test_ablations_train_each_variant_and_resume(toy_labels, tmp_path):
    validation = ("--val-images", toy_labels.parent / "images", "--val-truth", toy_labels)
    command = ("ablate", toy_labels, *validation, "--epochs", "1", "--size", "72", "--cpu", "--cache")
    command += ("--out", tmp_path / "runs", "--seeds", "2", "--variant")
    first = run(*command, "sum")
    assert first.stdout == (tmp_path / "runs" / "ablation.md").read_text()
    assert [line.split(" | ")[:2] for line in first.stdout.splitlines()[2:]] == [["| wmf", "2"], ["| sum", "2"]]
    runs = {path.parent.name: weaveface.load(path) for path in (tmp_path / "runs").glob("*/weights.safetensors")}
    assert {name: network.config.fusion for name, network in runs.items()} == {
        "wmf-0": "weave", "wmf-1": "weave", "sum-0": "sum", "sum-1": "sum"
    }  # fmt: skip
    assert not runs["sum-0"].heads[0].weight.equal(runs["sum-1"].heads[0].weight)
    again = run(*command, "sum")
    assert (again.stdout, "Saved step" in again.stderr) == (first.stdout, False)
    assert "unknown variant 'product'" in run(*command, "product").stderr


@pytest.mark.parametrize("half_life", [1, 20])
def test_influence_halves_as_the_state_does(half_life, monkeypatch):
    scan = SS2D(4, scans=1).eval()
    with torch.no_grad():
        for parameter in (scan.conv.weight, scan.dt_weight, scan.dt_bias, scan.skip):
            parameter.zero_()
        scan.conv.bias.fill_(1)
        scan.A_log.fill_(-math.log(half_life))  # dt is ln 2
    monkeypatch.setattr("torch.randint", lambda tokens, shape, **_: torch.full(shape, tokens - 1))
    influence = influence_by_distance(scan, torch.randn(1, 4, 8, 50), torch.Generator())
    ratios = influence[1 + half_life : 11 + half_life] / influence[1:11]
    torch.testing.assert_close(ratios, torch.full_like(ratios, 0.5), rtol=1e-3, atol=0)


def test_distances_that_hold_a_share():
    reach = Reach.of(np.array([25.0, 40, 30, 4.5, 0.5]), 2)
    assert reach.own == 0.25
    assert [reach.within(share) for share in (0.5, 0.9, 0.99, 1)] == [1, 2, 3, 4]


def test_the_reach_command(toy_labels, tmp_path):
    weaveface.save(weaveface.WeaveFace(SMALL), tmp_path / "w.safetensors")
    command = ("reach", toy_labels.parent, "--weights", tmp_path / "w.safetensors", "--most", "1")
    lines = run(*command, "--plot", tmp_path / "reach.png").stdout.splitlines()
    rows = {cells[1].strip(): cells for line in lines if len(cells := line.split("│")) > 2}
    paper, mamba = (int(rows[f"untrained, {init}"][-2].replace(",", "")) for init in ("paper", "mamba"))
    assert paper < 10 < 50 < mamba
    with Image.open(tmp_path / "reach.png") as plot:
        assert plot.width > 2 * plot.height
    assert "already exists" in run(*command, "--plot", tmp_path / "reach.png").stderr
    weaveface.save(weaveface.WeaveFace(weaveface.Config(fusion="sum")), tmp_path / "w.safetensors")
    assert "has no scans" in run(*command).stderr
