from dataclasses import replace

import numpy as np
import pytest
import torch

from weaveface import Config, Recipe, WeaveFace
from weaveface.settings import Execution
from weaveface.training.adaptive_loss import adaptive_loss
from weaveface.training.batches import Batch, batches, decode_all
from weaveface.training.dataset import Example, read_examples
from weaveface.training.distort import Distortion, distort, turn_points
from weaveface.training.graphs import padded
from weaveface.training.loop import Trainer
from weaveface.training.mosaic import FacePicker
from weaveface_tests.helpers import DEVICES, random_batch

CPU = torch.device("cpu")
LIGHT = Config("slim_resnet", fusion="weave2", layers=1, head="light")


def distorted(tile, device="cpu", **numbers):
    return distort(tile.repeat(1, 3, 1, 1).to(device), torch.tensor([Distortion(**numbers)]))[0].cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("angle", "stretch"), [(0, 1), (0.4, 1.2), (-1.7, 0.85)])
def test_boxes_and_landmarks_follow_a_turned_face(angle, stretch, device):
    ys, xs = torch.meshgrid(*[torch.arange(128) + 0.5] * 2, indexing="ij")
    tile = (((xs - 50) / 15) ** 2 + ((ys - 70) / 25) ** 2 < 1).float()
    tile[60, 44] = 100
    points = np.array([[[35, 45], [65, 95], *[[44.5, 60.5]] * 5]], np.float32)
    (moved,) = turn_points(points, angle, stretch, 128)
    result = distorted(tile, device, angle=angle, stretch=stretch)[0]
    rows, columns = (result > 0.5).nonzero().T
    assert np.abs(moved[:2] - [[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]]).max() < 1.1
    assert np.abs(moved[2] - [xs.flatten()[result.argmax()], ys.flatten()[result.argmax()]]).max() < 1


def test_a_face_that_is_turned_out_of_its_tile_is_dropped():
    assert len(turn_points(np.array([[[0, 0], [12, 12], *[[6, 6]] * 5]], np.float32), 0.7, 1, 128)) == 0


def test_a_cover_changes_only_its_ellipse_and_a_blur_averages():
    tile = torch.rand(64, 64)
    covered = distorted(tile, cover_x=20, cover_y=40, cover_width=5, cover_height=10, plainness=1, red=9)[2]
    inside = (covered - tile).abs() > 1e-4
    assert (covered[inside] == 9).all()
    assert (inside.nonzero().amin(0).tolist(), inside.nonzero().amax(0).tolist()) == ([30, 15], [49, 24])
    torch.testing.assert_close(distorted(tile, blur=1)[0, 5, 8], tile[4:7, 7:10].mean())


def test_a_sample_follows_from_its_place_alone_and_keeps_its_labels(toy_labels):
    examples, recipe = read_examples(toy_labels)[0], Recipe.named("long", size=192)
    (whole,) = batches(examples, recipe, [range(8)], CPU, decode_all(examples, CPU))
    alone = list(batches(examples, recipe, [range(place, place + 1) for place in range(8)], CPU))
    torch.testing.assert_close(torch.cat([each.images for each in alone]), whole.images)
    torch.testing.assert_close(torch.cat([each.faces for each in alone]), whole.faces)
    noses, sides = whole.faces[:, 8:10].long().clamp(0, 191), whole.faces[:, 2:4] - whole.faces[:, :2]
    grey = whole.images.mean(1)
    is_bright = grey[whole.owners, noses[:, 1], noses[:, 0]] > grey.flatten(1).median(1).values[whole.owners] + 30
    assert is_bright[sides.amin(1) > 20].float().mean() > 0.7  # Some are covered.


@pytest.mark.parametrize(("faceless", "share"), [(0, 0), (1, 0.02), (50, 0.12)])
def test_images_without_faces_get_their_share_of_the_tiles(tmp_path, faceless, share):
    face = np.array([[[100, 100], *[[180, 180]] * 6]], np.float32)
    examples = [Example(tmp_path, 400, 300, face[: int(index < 49)]) for index in range(49 + faceless)]
    picker, rng = FacePicker(examples, varied=True), np.random.default_rng(0)
    assert np.mean([picker.draw(2, 384, rng)[0] >= 49 for _ in range(8000)]) == pytest.approx(share, abs=0.015)


def test_the_padding_of_a_graph_changes_no_loss_or_gradient():
    anchors = WeaveFace(LIGHT).anchors(images := torch.zeros(2, 3, 96, 128))
    predictions, faces, owners = random_batch([4, 9], anchors)
    batch = Batch(images, faces, owners)
    losses = [adaptive_loss(predictions, anchors, *each[1:]) for each in (batch, padded(batch, 40))]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), predictions) for loss in losses))


def test_an_interrupted_run_resumes_to_the_same_bits(toy_labels, tmp_path):
    def stop(*_):
        if stopped.state.step == 2:
            raise KeyboardInterrupt

    def trainer(name):
        return Trainer(examples, tmp_path / name, LIGHT, recipe, Execution(cpu=True, workers=0, save_seconds=0))

    examples, recipe = read_examples(toy_labels)[0], Recipe.named("long", epochs=2, batch_size=2, size=72)
    (stopped := trainer("stopped")).network.register_forward_pre_hook(stop)
    with pytest.raises(KeyboardInterrupt):
        stopped.run()
    assert trainer("stopped").run().read_bytes() == trainer("whole").run().read_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("config", [LIGHT, Config(layers=1)])
def test_a_graphed_run_learns_as_an_eager_one(toy_labels, tmp_path, monkeypatch, config):
    monkeypatch.setattr("weaveface.training.graphs.SPARE_ROOM", 1)  # so that it is captured again
    monkeypatch.setattr("weaveface.training.loop.STEPS_PER_REPORT", 1)
    recipe, losses = Recipe.named("long", epochs=8, batch_size=2, size=192, lr=3e-4), []
    for graphs in (False, True):
        execution = replace(Execution(precision="fp32", cache=True, workers=0), graphs=graphs)
        trainer = Trainer(read_examples(toy_labels)[0], tmp_path / str(graphs), config, recipe, execution)
        trainer.run()
        losses.append(torch.tensor([sum(row.values()) - row["epoch"] for row in trainer.state.losses]))
    torch.testing.assert_close(*losses, rtol=0.05, atol=0)
