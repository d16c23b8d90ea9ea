import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file
from torchvision.ops import box_iou

from helpers import slow
from weave_fusion import no_decay_parameters
from weaveface import Config, Detector, InputError, Recipe, WeaveFace, load, save
from weaveface.images import read_image
from weaveface.labels import read_labels
from weaveface.settings import Execution
from weaveface.training.augment import Crop, crop_points
from weaveface.training.dataset import Example, read_examples
from weaveface.training.loop import CHECKPOINT, WEIGHTS, Trainer
from weaveface.training.optimizer import build_optimizer, set_one_cycle
from weaveface.weights import read_file
from weaveface_tests.helpers import SMALL, SMALL_OPTIONS, run

SHORT = Recipe(epochs=3, batch_size=2, size=64)
SHORT_OPTIONS = (*SMALL_OPTIONS, "--epochs", "3", "--batch-size", "2", "--size", "64", "--cpu")
ON_CPU = Execution(cpu=True, workers=0)
PHOTOS = (
    "0--Parade/0_Parade_marchingband_1_849.webp",
    "13--Interview/13_Interview_Interview_Sequences_13_532.webp",
    "13--Interview/13_Interview_Interview_On_Location_13_997.webp",
)


@pytest.mark.slow
def test_a_short_training_finds_its_faces(shared, tmp_path):
    folder, examples = shared / "data" / "widerface" / "train", []
    labels = {image.name: image.points for image in read_labels(folder / "label.txt")}
    for index, name in enumerate(PHOTOS):
        # A small square around the face, which sits at another place in each.
        ((low, high, *_),) = labels[name]
        side = int(2.2 * (high - low).max())
        crop = Crop(*((low + high) / 2 - side * (0.35 + 0.15 * index)).astype(int).tolist(), side, side, False)
        photo = read_image(folder / "images" / name).crop((crop.left, crop.top, crop.left + side, crop.top + side))
        photo.resize((64, 64)).save(tmp_path / f"{index}.png")
        examples.append(Example(tmp_path / f"{index}.png", 64, 64, crop_points(labels[name], crop, 64)))

    recipe = Recipe(epochs=300, batch_size=3, size=64, lr=0.003, crop_scales=(0.8, 1.0))
    detector = Detector(Trainer(examples, tmp_path / "run", Config(layers=1), recipe, ON_CPU).run())
    for path, _, _, points in examples:
        faces, truth = detector(path), torch.from_numpy(points)
        assert len(faces) == 1
        assert box_iou(faces.boxes, truth[:, :2].flatten(1)) > 0.6
        assert (faces.landmarks - truth[:, 2:]).norm(dim=2).mean() < 3


def test_the_schedule_is_pytorchs_one_cycle():
    ours, theirs = (torch.optim.AdamW([torch.zeros(1, requires_grad=True)]) for _ in range(2))
    schedule = torch.optim.lr_scheduler.OneCycleLR(theirs, 1e-3, total_steps=1000)
    for step in range(1000):
        # PyTorch's rise ends on step 299, and its fall on step 999.
        set_one_cycle(ours, 1e-3, 0.3 * step / 299 if step < 299 else 0.3 + 0.7 * (step - 299) / 700)
        for key in ("lr", "betas", "weight_decay"):
            assert ours.param_groups[0][key] == pytest.approx(theirs.param_groups[0][key])
        theirs.step()
        schedule.step()


def test_weight_decay_spares_the_scans_on_request():
    network = WeaveFace(SMALL)
    assert [group["weight_decay"] for group in build_optimizer(network, Recipe()).param_groups] == [0.01]
    _, spared = build_optimizer(network, Recipe(decay_scans=False)).param_groups
    assert (spared["weight_decay"], len(spared["params"])) == (0, len(no_decay_parameters(network)))


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(toy_labels, tmp_path):
    command = ["train", toy_labels, *SHORT_OPTIONS, "--out"]
    killed = [*command, tmp_path / "killed", "--save-seconds", "0"]
    same_threads = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([sys.executable, "-m", "weaveface", *killed], env=same_threads) as process:
        while not (tmp_path / "killed" / CHECKPOINT).exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert 0 < read_file(tmp_path / "killed" / CHECKPOINT)[2]["run"]["step"] < 6

    assert "Resuming at step" in run(*command, tmp_path / "killed", "--cache").stderr
    assert run(*command, tmp_path / "whole").exit_code == 0
    resumed, whole = (load_file(tmp_path / name / CHECKPOINT) for name in ("killed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_dropout_resumes_too(toy_labels, tmp_path):
    def interrupt_the_fourth_step(*_):
        if trainer.state.step == 3 and trainer.execution.save_seconds == 0:
            raise KeyboardInterrupt

    def train(name, save_seconds):
        nonlocal trainer
        trainer = Trainer(examples, tmp_path / name, SMALL, SHORT, replace(ON_CPU, save_seconds=save_seconds))
        trainer.network.backbone.stem.append(torch.nn.Dropout()).register_forward_hook(interrupt_the_fourth_step)
        return load_file(trainer.run())

    trainer, (examples, _) = None, read_examples(toy_labels)
    with pytest.raises(KeyboardInterrupt):
        train("stopped", 0)
    torch.testing.assert_close(train("stopped", 100), train("whole", 100), rtol=0, atol=0)


def test_validation_curves_and_a_finished_run(toy_labels, tmp_path):
    validation = ("--val-images", toy_labels.parent / "images", "--val-truth", toy_labels, "--validate-every", "2")
    command = ("train", toy_labels, *SHORT_OPTIONS, *validation, "--out", tmp_path / "[run]")
    assert "[run]/weights.safetensors" in run(*command).stderr
    history = json.loads((tmp_path / "[run]" / "history.json").read_text())
    assert [(row["epoch"], 0 <= row["all"] <= 100) for row in history["validation AP"]] == [(2, True), (3, True)]
    assert min(history["loss"][-1].values()) > 0
    with Image.open(tmp_path / "[run]" / "curves.png") as curves:
        assert curves.width > 2 * curves.height

    files = {path: path.read_bytes() for path in (tmp_path / "[run]").glob("*.safetensors")}
    assert "Finished after 6 steps" in run(*command).stderr
    assert "belongs to another run (lr 0.001, now 0.5)" in run(*command, "--lr", "0.5").stderr
    toy_labels.write_text(toy_labels.read_text() + "1 2 3 4\n")
    assert "belongs to another run (labels" in run(*command).stderr
    (tmp_path / "[run]" / CHECKPOINT).rename(tmp_path / CHECKPOINT)
    assert "weights.safetensors already exists" in run(*command).stderr
    (tmp_path / CHECKPOINT).rename(tmp_path / "[run]" / CHECKPOINT)
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize("recipe", ["paper", "quick"])
def test_starting_from_weights(toy_labels, tmp_path, recipe):
    network, start = WeaveFace(SMALL), tmp_path / "start.safetensors"
    save(network, start)
    command = ("train", toy_labels, "--recipe", recipe, "--epochs", "1", "--batch-size", "2", "--size", "72", "--cpu")
    command += ("--lr", "1e-8", "--out", tmp_path / "run", "--start-from", start)
    assert run(*command).exit_code == 0
    trained = load(tmp_path / "run" / WEIGHTS)
    torch.testing.assert_close(dict(trained.named_parameters()), dict(network.named_parameters()))
    assert trained.backbone.stem[0].norm.num_batches_tracked == 2
    assert "leave out" in run(*command, "--scans", "4").stderr
    save(trained, start)
    assert "belongs to another run (start" in run(*command).stderr


def test_a_time_budget_runs_the_whole_schedule(toy_labels, tmp_path, monkeypatch):
    recipe = replace(SHORT, epochs=1, minutes=1)
    trainer = Trainer(read_examples(toy_labels)[0], tmp_path / "run", SMALL, recipe, ON_CPU)
    monkeypatch.setattr("weaveface.training.loop.monotonic", lambda: 6.0 * trainer.state.step)
    rates = []
    trainer.optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    trainer.run()
    # The clock starts after the first step.
    assert (len(rates), rates[1], rates[4]) == (11, pytest.approx(1e-3 / 25), pytest.approx(1e-3))
    assert rates[-1] < 1e-4


def test_a_diverged_run_keeps_its_last_good_checkpoint(toy_labels, tmp_path):
    trainer = Trainer(read_examples(toy_labels)[0], tmp_path / "run", SMALL, SHORT, replace(ON_CPU, save_seconds=0))
    trainer.network.heads[0].bias.register_hook(lambda grad: grad * (torch.nan if trainer.state.step else 1))
    with pytest.raises(InputError, match="diverged by step 2"):
        trainer.run()
    assert load(tmp_path / "run" / CHECKPOINT).config == SMALL


@pytest.mark.parametrize("options", [(), ("--cache",)])
def test_images_that_were_cut_short_are_all_named_before_the_first_step(toy_labels, tmp_path, monkeypatch, options):
    for path in sorted(toy_labels.parent.rglob("*.png"))[1::2]:
        with Image.open(path) as image:
            image.copy().save(path, "JPEG")
        path.write_bytes(path.read_bytes()[:-200])
    monkeypatch.delattr(Trainer, "_step")
    result = run("train", toy_labels, *SHORT_OPTIONS, *options, "--out", tmp_path / "run")
    assert [f"{index}.png: image file is truncated" in result.stderr for index in range(4)] == [False, True] * 2


def test_two_runs_cannot_share_a_folder(toy_labels, tmp_path, monkeypatch):
    monkeypatch.setattr("weaveface.training.loop.LOCK_SECONDS", 0)
    with FileLock(tmp_path / ".lock"):
        assert "another run is training" in run("train", toy_labels, *SHORT_OPTIONS, "--out", tmp_path).stderr


@pytest.mark.parametrize("recipe", [slow(()), ("--recipe", "quick", "--size", "72")])
def test_two_processes_in_mixed_precision_with_images_without_faces(toy_labels, tmp_path, recipe):
    lines = toy_labels.read_text().splitlines()
    toy_labels.write_text("\n".join(lines[:2] + lines[2::2]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["train", toy_labels, *SHORT_OPTIONS, *recipe, "--precision", "bf16", "--out", tmp_path / "run"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "weaveface", *command],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Finished after 6 steps") == 1
    assert load(tmp_path / "run" / WEIGHTS).config == SMALL


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_on_the_gpu(toy_labels, tmp_path, precision):
    execution = Execution(precision=precision, cache=True)
    trainer = Trainer(read_examples(toy_labels)[0], tmp_path / "run", SMALL, replace(SHORT, epochs=60), execution)
    trainer.run()
    assert trainer.state.losses[-1]["class"] < trainer.state.losses[0]["class"]
