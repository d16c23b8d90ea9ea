import colorsys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from weaveface import InputError, Recipe
from weaveface.model.pixels import MEAN_BGR, Normalize
from weaveface.training.augment import Crop, colour_matrix, crop_points, draw_crop, render
from weaveface.training.batches import batches, decode_all
from weaveface.training.dataset import Example, read_examples
from weaveface_tests.helpers import DEVICES, LANDMARK_PLACES

CPU = torch.device("cpu")


def face(*box):
    return np.array([[box[:2], box[2:], *[(np.nan, np.nan)] * 5]], np.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_rendering_equals_cropping_and_resizing_one_by_one(device):
    image = torch.randint(256, (50, 70, 4), dtype=torch.uint8).index_fill(2, torch.tensor(3), 255)
    crops = [Crop(3, 5, 40, 40, False), Crop(60, 40, 10, 10, True), Crop(0, 0, 64, 48, False), Crop(1, 1, 24, 32, True)]
    windows = torch.tensor([(70 * crop.top + crop.left, 70, *crop[2:]) for crop in crops])
    colours = torch.from_numpy(colour_matrix()).expand(4, 4, 3)
    rendered = render(*(x.to(device) for x in (image.view(torch.int32).flatten(), windows, colours)), 32).cpu()
    for actual, (left, top, width, height, mirrored) in zip(rendered, crops, strict=True):
        part = Normalize()(image[None, top : top + height, left : left + width, :3])
        part = F.interpolate(part, [32 * side // max(width, height) for side in (height, width)], mode="bilinear")[0]
        expected = F.pad(part, (0, 32 - part.shape[2], 0, 32 - part.shape[1]))
        torch.testing.assert_close(actual, expected.flip(2) if mirrored else expected, atol=1e-3, rtol=0)


def test_colour_jitter():
    def jitter(rgb, **change):
        return (np.array([*rgb, 255]) @ colour_matrix(**change))[::-1]

    np.testing.assert_allclose(jitter((90, 60, 30), brightness=10, contrast=1.5), (150, 105, 60), rtol=1e-6)
    np.testing.assert_allclose(jitter((90, 60, 30), saturation=0.5), (75, 60, 45), rtol=1e-6)
    hue = 360 * colorsys.rgb_to_hsv(*jitter((150, 100, 100), hue=30))[0]
    assert hue == pytest.approx(30, abs=1e-3)


def test_crops_hold_a_whole_face_or_else_the_whole_image():
    rng, scales = np.random.default_rng(0), Recipe().crop_scales
    crops = [draw_crop(face(150, 40, 170, 60), 200, 100, scales, rng) for _ in range(200)]
    assert {crop.width for crop in crops} == {30, 45, 60, 80, 100}
    assert 70 < sum(crop.mirrored for crop in crops) < 130
    for left, top, side, _, _ in crops:
        assert 0 <= left <= 150 < 170 <= left + side <= 200
        assert 0 <= top <= 40 < 60 <= top + side <= 100
    for points in (face(0, 0, 150, 90), np.zeros((0, 7, 2))):
        assert draw_crop(points, 200, 100, scales, rng)[:4] == (0, 0, 200, 100)


def test_faces_are_kept_by_their_centre_and_cut_to_the_crop():
    points = np.concatenate([face(5, 20, 25, 30), face(0, 20, 18, 30)])
    (kept,) = crop_points(points, Crop(10, 10, 50, 50, True), 100)
    assert kept[:2].ravel().tolist() == [70, 20, 100, 40]
    assert np.isnan(kept[2:]).all()
    assert points[0, 0, 0] == 5


def test_labels_stay_on_the_faces(toy_labels):
    examples, _ = read_examples(toy_labels)
    (batch,) = batches(examples, Recipe(size=160), [range(60)], CPU)
    brightness = batch.images[:, 1] + MEAN_BGR[1]
    assert batch.owners.tolist() == list(range(60))
    mirrored = 0
    for image, points in zip(brightness, batch.faces.view(-1, 7, 2), strict=True):
        ys, xs = (image > image.min() + 15).nonzero().T
        bounds = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
        assert (bounds - points[:2].flatten()).abs().max() < 2
        assert (image[points[2:, 1].long(), points[2:, 0].long()] > image.max() - 1).all()
        assert points[2, 0] < points[3, 0]
        assert points[5, 0] < points[6, 0]
        mirrored += bool(points[2, 1] > points[3, 1]) == bool(LANDMARK_PLACES[0, 1] < LANDMARK_PLACES[1, 1])
    assert 15 < mirrored < 45


@pytest.mark.parametrize("device", DEVICES)
def test_cache_workers_and_batch_boundaries_change_nothing(toy_labels, device):
    examples, recipe, device = read_examples(toy_labels)[0], Recipe(size=64), torch.device(device)
    (plain,) = batches(examples, recipe, [range(8)], device)
    (cached,) = batches(examples, recipe, [range(8)], device, decode_all(examples, device))
    halves = list(batches(examples, recipe, [range(4), range(4, 8)], device, workers=1))
    torch.testing.assert_close(cached, plain, rtol=0, atol=0)
    torch.testing.assert_close(torch.cat([half.images for half in halves]), plain.images)


def test_a_cache_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"needs 4000000\.0 GB"):
        decode_all([Example(tmp_path, 10**8, 10**7, face(0, 0, 1, 1))], CPU)


def test_an_image_damaged_past_its_header_is_named(toy_labels):
    path = toy_labels.parent / "images" / "toys" / "0.png"
    Image.effect_noise((200, 260), 50).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"^\S*0\.png: image file is truncated"):
        list(batches(read_examples(toy_labels)[0], Recipe(size=64), [range(4)], CPU, workers=1))
