"""Stand-ins for faces and for a trained network, whose right answers are known exactly."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou
from typer.testing import CliRunner

from weaveface import Config, Predictions, WeaveFace
from weaveface.cli import app
from weaveface.model.anchors import corners, encode_boxes, encode_landmarks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL = Config(neck="fpn", scans=1)
SMALL_OPTIONS = ("--neck", "fpn", "--scans", "1")
# Lopsided, so that a mirror image that is not undone shows.
LANDMARK_PLACES = np.array([[0.25, 0.3], [0.7, 0.35], [0.45, 0.55], [0.3, 0.8], [0.65, 0.75]])


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def random_batch(faces_per_image, anchors):
    owners = torch.repeat_interleave(torch.tensor(faces_per_image))
    centres, sizes = 96 * torch.rand(len(owners), 2), 3 + 70 * torch.rand(len(owners), 1) ** 2
    faces = torch.cat([corners(centres, sizes * torch.tensor([1, 1.2])), 96 * torch.rand(len(owners), 10)], 1)
    faces[::3, 4:] = torch.nan
    shape = (len(faces_per_image), len(anchors))
    return Predictions(*(torch.randn(*shape, n, requires_grad=True) for n in (4, 2, 10))), faces, owners


def assert_same_loss_and_gradients(batched, plain, faces_per_image, anchors, device):
    predictions, faces, owners = random_batch(faces_per_image, anchors)
    moved = Predictions(*(each.to(device) for each in predictions))
    actual = batched(moved, *(each.to(device) for each in (anchors, faces, owners))).cpu()
    expected = plain(predictions, faces, owners)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), predictions) for loss in (actual, expected)))


def dark_box(size, box):
    image = Image.new("RGB", size, "white")
    image.paste((60, 60, 60), box)
    return image


class DarkBoxFinder(WeaveFace):
    """Predicts the bounds of an image's dark pixels, with landmarks placed symmetrically in them."""

    places = torch.tensor([[0.25, 0.3], [0.75, 0.3], [0.5, 0.5], [0.3, 0.8], [0.7, 0.8]])

    def __init__(self):
        super().__init__(SMALL)
        self.sizes_seen = []

    def forward(self, images):
        self.sizes_seen.append((images.shape[3], images.shape[2]))
        anchors = self.anchors(images)
        logits = torch.tensor([9.0, 0.0]).repeat(1, len(anchors), 1)
        box = torch.tensor([0.0, 0.0, 1.0, 1.0])
        if (dark := images[0, 1] < 40).any():
            xs, ys = dark.any(0).nonzero(), dark.any(1).nonzero()
            box = torch.cat([xs[0], ys[0], xs[-1] + 1, ys[-1] + 1]).float()
            logits[0, box_iou(box[None], corners(anchors[:, :2], anchors[:, 2:]))[0].topk(3).indices, 1] = 11
        landmarks = (box[:2] + self.places * (box[2:] - box[:2])).flatten()
        boxes = encode_boxes(box.expand(1, len(anchors), 4), anchors)
        return Predictions(boxes, logits, encode_landmarks(landmarks, anchors)[None])


def write_toy_dataset(folder, count=4):
    """Black images, each with a grey face that has a white dot on every landmark. Returns the label file."""
    (folder / "images" / "toys").mkdir(parents=True)
    rng, lines = np.random.default_rng(0), []
    for index in range(count):
        size = (200 + 30 * index, 260 - 25 * index)
        (x, y), side = rng.integers(10, 90, 2).tolist(), 80
        image = Image.new("RGB", size)
        image.paste((110, 110, 110), (x, y, x + side, y + side))
        landmarks = (LANDMARK_PLACES * side + (x, y)).round()
        for point in landmarks.tolist():
            ImageDraw.Draw(image).circle(point, 4, fill="white")
        image.save(folder / "images" / "toys" / f"{index}.png")
        triples = " ".join(f"{px} {py} 0.0" for px, py in landmarks)
        lines += [f"# toys/{index}.png", f"{x} {y} {side} {side} {triples} 0.9"]
    (folder / "label.txt").write_text("\n".join(lines) + "\n")
    return folder / "label.txt"
