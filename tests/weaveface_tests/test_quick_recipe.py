from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torchvision.ops import box_iou, distance_box_iou_loss

from weaveface import Config, InputError, Recipe, WeaveFace
from weaveface.model.anchors import SIDES, corners, decode_boxes, encode_landmarks, make_anchors
from weaveface.model.pixels import MEAN_BGR
from weaveface.settings import Execution
from weaveface.training.adaptive_loss import adaptive_loss, nearby_anchors
from weaveface.training.batches import batches, decode_all, share_of_step
from weaveface.training.dataset import Example, read_examples
from weaveface.training.initial import start_near_identity
from weaveface.training.loop import Trainer
from weaveface.training.mosaic import FacePicker
from weaveface.training.muon import Muon, orthogonalise
from weaveface.training.validation import Validation
from weaveface_tests.helpers import DEVICES, SMALL, assert_same_loss_and_gradients, random_batch

CPU = torch.device("cpu")
ANCHORS = make_anchors(96, 128, (8, 16, 32), CPU)


def suitable(box, anchors):
    """The definition, over all anchors."""
    centre, extent = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
    stride = torch.tensor([8.0, 16, 32])[(anchors[:, 2:] > torch.tensor([32, 128])).sum(1)][:, None]
    cells_apart = ((anchors[:, :2] / stride).floor() - (centre / stride).floor()).abs()
    inside = (anchors[:, :2] - centre).abs() < (extent / 2).maximum(0.75 * stride)
    ratio = extent.prod().sqrt().clamp(12, 512) / anchors[:, 2]
    return ((cells_apart <= 1) & inside).all(1) & (ratio > 0.48) & (ratio < 1.4) & (extent.max() >= 5)


def loss_face_by_face(predictions, faces, owners):
    boxes, margins = decode_boxes(predictions.boxes, ANCHORS), predictions.logits.diff()[..., 0]
    claims = {}
    for face, image in zip(faces, owners.tolist(), strict=True):
        rows = suitable(face[:4], ANCHORS).nonzero()[:, 0]
        iou = box_iou(face[None, :4], boxes[image, rows])[0].detach()
        merit = iou**3 * margins[image, rows].sigmoid().sqrt()
        for best in merit.argsort(descending=True)[: max(1, round(iou.sort().values[-10:].sum().item()))]:
            claims.setdefault((image, int(rows[best])), []).append((merit[best].item(), iou[best], face))
    quality, box_terms, landmark_terms = torch.zeros_like(margins), [], []
    for (image, row), claimants in claims.items():
        _, quality[image, row], face = max(claimants, key=lambda claim: claim[0])
        box_terms.append(distance_box_iou_loss(boxes[image, row], face[:4]))
        if face[4].isfinite():
            target = encode_landmarks(face[None, 4:], ANCHORS[row, None])[0]
            landmark_terms.append(F.l1_loss(predictions.landmarks[image, row], target, reduction="sum"))
    entropy = F.binary_cross_entropy(margins.sigmoid(), quality, reduction="sum")
    box, landmarks = torch.stack(box_terms).mean(), torch.stack(landmark_terms).mean()
    return torch.stack([0.6 * entropy / len(claims), 2 * box, 0.05 * landmarks])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("faces_per_image", [[5], [3, 0, 7], [40, 2]])
def test_batched_loss_and_gradients_equal_a_loop_over_faces(faces_per_image, device):
    assert_same_loss_and_gradients(adaptive_loss, loss_face_by_face, faces_per_image, ANCHORS, device)


@pytest.mark.parametrize("size", [(480, 480), (333, 1021)])
def test_every_face_has_its_nearby_anchors(size):
    anchors = make_anchors(*size, (8, 16, 32), CPU)
    boxes = corners(torch.rand(60, 2) * torch.tensor(size[::-1]), torch.logspace(0.7, 3.1, 60)[:, None].expand(-1, 2))
    candidates, suits = nearby_anchors(boxes, anchors)
    for box, rows, kept in zip(boxes, candidates, suits, strict=True):
        assert sorted(rows[kept].tolist()) == suitable(box, anchors).nonzero()[:, 0].tolist() != []
    assert set(anchors[candidates[suits], 2].tolist()) == {side for sides in SIDES for side in sides}


def test_a_batch_without_faces_learns_only_background():
    predictions, _, _ = random_batch([1, 1], ANCHORS)
    loss = adaptive_loss(predictions, ANCHORS, torch.zeros(0, 14), torch.zeros(0, dtype=int))
    boxes, logits, landmarks = torch.autograd.grad(loss.sum(), predictions)
    assert (boxes.any(), (logits[..., 1] > 0).all(), landmarks.any()) == (False, True, False)


def test_labels_stay_on_the_faces_of_every_grid(toy_labels):
    examples, recipe = read_examples(toy_labels)[0], Recipe.named("quick")
    (batch,) = batches(examples, recipe, [range(8)], CPU)
    (cached,) = batches(examples, recipe, [range(8)], CPU, decode_all(examples, CPU))
    torch.testing.assert_close(cached, batch, rtol=0, atol=0)
    whole = 0
    for points, owner in zip(batch.faces.view(-1, 7, 2), batch.owners.tolist(), strict=True):
        side = 480 // (owner % 4 + 1)
        corner = (points[:2].mean(0) // side * side).int()
        tile = batch.images[owner, 1, corner[1] :, corner[0] :][:side, :side] + MEAN_BGR[1]
        if (points[1] - points[0] < side - 1).any():  # A face that fills its tile has no edge to find.
            ys, xs = (tile > tile.min() + 15).nonzero().T
            bounds = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
            assert (bounds - (points[:2] - corner).flatten()).abs().max() < 2.5
        if ((marks := (points[2:] - corner).long()) >= 0).all() and (marks < side).all():
            assert (tile[marks[:, 1], marks[:, 0]] > tile.max() - 30).all()
            whole += 1
    assert whole > 45


def test_each_of_four_processes_sees_every_grid():
    shares = [share_of_step(3, 16, rank, 4) for rank in range(4)]
    assert [place for share in shares for place in share] == list(range(48, 64))
    assert all({place % 4 for place in share} == {0, 1, 2, 3} for share in shares)


def test_a_lone_large_face_is_drawn_beside_crowds(tmp_path):
    def example(count, side):
        points = np.zeros((count, 7, 2), np.float32)
        points[:, 0], points[:, 1] = 300, 300 + side
        return Example(tmp_path, 1000, 900, points)

    picker, rng = FacePicker([example(0, 1), example(900, 40), example(1, 300)]), np.random.default_rng(0)
    drawn = [picker.draw(1, 480, rng) for _ in range(400)]
    assert 0 not in (indices := [index for index, _ in drawn])
    assert 150 < indices.count(2) < 350
    assert all(0 <= crop.left <= 1000 - crop.width and 0 <= crop.top <= 900 - crop.height for _, crop in drawn)


@pytest.mark.parametrize("shape", [(16, 144), (72, 32)])
def test_orthogonalising_keeps_the_singular_vectors(shape):
    matrices = torch.randn(3, *shape)
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    values = u.mT @ orthogonalise(matrices) @ vh.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-4, rtol=0)
    assert 0.6 < diagonal.min() <= diagonal.max() < 1.25


def test_muon_steps_as_pytorchs_muon_and_adamw_do():
    ours = [torch.randn(16, 8, 3, 3).to(memory_format=torch.channels_last), torch.randn(16, 8, 3, 3), torch.randn(5)]
    theirs = [x.reshape(len(x), -1).clone() for x in ours]
    first = [x.clone() for x in theirs]
    optimizers = [
        Muon([{"params": ours[:2], "matrices": True, "weight_decay": 0.1}, {"params": ours[2:]}], 0.01),
        torch.optim.Muon(theirs[:2], 0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], 0.01, betas=(0.9, 0.99)),
    ]
    for _ in range(4):
        for x, other in zip(ours, theirs, strict=True):
            x.grad = torch.randn_like(x)
            other.grad = x.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    for x, other, start in zip(ours, theirs, first, strict=True):
        # PyTorch's orthogonalises in bfloat16.
        assert (x.reshape(other.shape) - other).norm() < 0.03 * (other - start).norm()


@torch.no_grad()
def test_a_new_neck_passes_its_input_on_and_scores_start_low():
    def explained_share(network):
        x = [torch.randn(2, 16, size, size) for size in (16, 8, 4)]
        own = network.neck(x)[0]
        inputs, outputs = (each.transpose(0, 1).flatten(1).T for each in (x[0], own))
        outputs = outputs - outputs.mean(0)
        return 1 - (inputs @ torch.linalg.lstsq(inputs, outputs).solution - outputs).var() / outputs.var()

    network = WeaveFace()
    before = explained_share(network)
    start_near_identity(network)
    assert explained_share(network) > 4 * before
    scores = network(50 * torch.randn(2, 3, 64, 64)).logits.softmax(-1)[..., 1]
    assert 0.005 < scores.min() <= scores.max() < 0.02


@pytest.mark.parametrize("config", [SMALL, Config(neck="fpn", divisor=1), Config(neck="fpn", fusion="sum")])
def test_an_interrupted_run_resumes_to_the_same_bits(toy_labels, tmp_path, config):
    def stop(*_):
        if stopped.state.step == 3:
            raise KeyboardInterrupt

    def trainer(name):
        return Trainer(examples, tmp_path / name, config, recipe, Execution(cpu=True, workers=0, save_seconds=0))

    examples, recipe = read_examples(toy_labels)[0], Recipe.named("quick", epochs=6, size=72)
    (stopped := trainer("stopped")).network.register_forward_pre_hook(stop)
    with pytest.raises(KeyboardInterrupt):
        stopped.run()
    torch.testing.assert_close(*(load_file(trainer(name).run()) for name in ("stopped", "whole")), rtol=0, atol=0)


def test_a_short_run_finds_toy_faces(toy_labels, tmp_path):
    recipe = Recipe.named("quick", epochs=150, size=192)  # Most crops then show the faces at their own size.
    trainer = Trainer(read_examples(toy_labels)[0], tmp_path / "run", SMALL, recipe, Execution(cpu=True, cache=True))
    trainer.run()
    assert trainer.score(Validation(toy_labels.parent / "images", toy_labels))["all"] > 90


def test_named_recipes():
    assert Recipe.named("paper", lr=None) == Recipe()
    assert Recipe.named("quick", lr=0.5, size=None) == replace(Recipe.named("quick"), lr=0.5)
    with pytest.raises(InputError, match="unknown recipe 'slow': choose from paper, quick, long, tune"):
        Recipe.named("slow")
    with pytest.raises(InputError, match="multiple of 12"):
        Recipe.named("quick", size=640)
    with pytest.raises(InputError, match="cannot decay the scans"):
        Recipe.named("quick", decay_scans=True)
