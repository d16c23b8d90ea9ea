import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from examples.efficientdet.cli import app
from examples.efficientdet.coco import read_labels
from examples.efficientdet.model import Architecture
from examples.efficientdet.training import Recipe, Trainer
from helpers import slow

ROOT = Path(__file__).parents[2]
SMALL = ["--no-pretrained", "--image-size", 128, "--batch-size", 4, "--workers", 0]


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def log(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_fits_four_images_and_draws_them(folder, tmp_path):
    out = tmp_path / "run"
    fit = ["--limit", 4, "--fusion", "weave2", "--epochs", 40, "--scales", 1, 1, "--lr", 6e-3]
    run("train", folder, "--out", out, *SMALL, *fit, "--val", folder, "--val-every", 100)
    assert log(out)[-1]["AP50"] >= 0.8
    run("evaluate", out, folder, "--out", out / "eval", "--pictures", 2, "--threshold", 0, "--workers", 0)
    assert json.loads((out / "eval" / "metrics.json").read_text())["AP50"] == pytest.approx(log(out)[-1]["AP50"])
    assert {found["category_id"] for found in json.loads((out / "eval" / "detections.json").read_text())} == {0, 7}
    assert sorted(path.name for path in (out / "eval").glob("*.jpg")) == ["000-0.jpg", "001-1.jpg"]
    assert Image.open(out / "eval" / "000-0.jpg").getchannel("G").getextrema()[1] > 200  # The yellow of a box.


@pytest.mark.parametrize("optimizer", ["adamw", slow("momentum")])
def test_a_resumed_run_equals_an_uninterrupted_one(folder, tmp_path, optimizer):
    command = ["train", folder, *SMALL, "--epochs", 2, "--wmf", "gated", "--optimizer", optimizer, "--out"]
    run(*command, tmp_path / "whole")
    # An unwritable log stops the run just after its first checkpoint.
    (tmp_path / "parts" / "log.jsonl").mkdir(parents=True)
    run(*command, tmp_path / "parts", status=1)
    (tmp_path / "parts" / "log.jsonl").rmdir()
    assert "add --resume" in run(*command, tmp_path / "parts", status=1)
    assert "lr was 0.002, not 0.1" in run(*command, tmp_path / "parts", "--resume", "--lr", 0.1, status=1)
    assert "1 of 2 epochs done" in run(*command, tmp_path / "parts", "--resume")
    whole, parts = (load_file(tmp_path / name / "last.safetensors") for name in ("whole", "parts"))
    # CUDA's pooling and resampling add their gradients in no fixed order.
    torch.testing.assert_close(parts, whole, rtol=0, atol=1e-2 if torch.cuda.is_available() else 0)


def test_checkpoint_format_and_what_evaluate_refuses(folder, document, tmp_path):
    path = tmp_path / "run" / "last.safetensors"
    run("train", folder, *SMALL, "--epochs", 1, "--out", path.parent)
    with safe_open(path, "pt") as file:
        header, keys = json.loads(file.metadata()["weave_fusion.efficientdet"]), set(file.keys())
    assert header == {
        "version": 1,
        "epoch": 1,
        "architecture": {"classes": ["red", "blue"], "wmf": "replace", "image_size": 128, "fusion": "weave"},
        "recipe": {"images": 5, "epochs": 1, "batch_size": 4, "optimizer": "adamw", "lr": 0.002}
        | {"weight_decay": 4e-5, "min_scale": 0.5, "max_scale": 1.5, "seed": 0},
    }
    name = "fpn.cell.0.fnode.0.combine.weave.fusion.mix.weight"
    assert {f"{group}/{name}" for group in ("model", "average", "optimizer.exp_avg", "optimizer.step")} < keys

    assert "is not empty" in run("evaluate", path, folder, "--out", folder, status=1)
    assert "as a checkpoint" in run("evaluate", folder / "annotations.json", folder, status=1)
    save_file({}, tmp_path / "new.safetensors", {"weave_fusion.efficientdet": json.dumps({"version": 2})})
    assert "newer than this release" in run("evaluate", tmp_path / "new.safetensors", folder, status=1)
    document["categories"][0]["name"] = "[green]"
    (folder / "annotations.json").write_text(json.dumps(document))
    assert "unknown categories ['[green]']" in run("evaluate", path, folder, status=1)


def test_bad_input_stops_training_before_anything_is_written(folder, document, tmp_path):
    document["categories"][0]["name"] = "green"
    (tmp_path / "val.json").write_text(json.dumps(document))
    for options, message in [
        (["--val", tmp_path / "val.json", "--val-images", folder / "images"], "unknown categories ['green']"),
        (["--images", tmp_path], "5 of 5 images are missing"),
        (["--image-size", 200], "multiple of 128"),
        (["--batch-size", 1], "2 or more images"),
        (["--scales", 2, 1], "--scales"),
        (["--resume"], "last.safetensors"),
    ]:
        output = run("train", folder, *SMALL, "--out", tmp_path / "run", *options, status=1)
        assert output.startswith("error: ")
        assert message in output
        assert not (tmp_path / "run").exists()


def test_the_scans_dynamics_and_the_gates_are_spared_from_weight_decay(folder):
    recipe = Recipe(5, 1, 4, "adamw", 1e-3, 0.5, 1, 1, 0)
    architecture, accelerator = (
        Architecture(["red", "blue"], "gated", 128),
        Accelerator(cpu=not torch.cuda.is_available()),
    )
    trainer = Trainer(read_labels(folder), architecture, recipe, accelerator, pretrained=False, workers=0)
    decay = {weight: group["weight_decay"] for group in trainer.optimizer.param_groups for weight in group["params"]}
    node = trainer.detector.fpn.cell[0].fnode[0].combine
    wmf = node.weave.fusion
    assert [decay[weight] for weight in (wmf.scan.ss2d.A_log, node.gate.weight, wmf.mix.weight)] == [0, 0, 0.5]


def test_a_diverged_epoch_is_not_saved(folder, tmp_path):
    output = run("train", folder, *SMALL, "--wmf", "none", "--lr", "1e30", "--out", tmp_path / "run", status=1)
    assert "diverged in epoch 2" in output
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "run" / "last.safetensors").values())


@pytest.mark.slow
def test_two_processes_train_on_batches_with_no_object_and_share_validation(folder, document, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    document["annotations"] = document["annotations"][:1]
    (folder / "annotations.json").write_text(json.dumps(document))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "examples.efficientdet"]
    command = [*launch, "train", folder, *SMALL, "--epochs", 2, "--val", folder, "--out", tmp_path / "run"]
    result = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 x cpu") == 1
    assert [(row["epoch"], "AP" in row) for row in log(tmp_path / "run")] == [(1, False), (2, True)]
