import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou

from weaveface import Predictions, WeaveFace
from weaveface.model.anchors import corners, encode_boxes, encode_landmarks, make_anchors
from weaveface.training.augment import render
from weaveface.training.loss import detection_loss, match
from weaveface_tests.helpers import DEVICES, SMALL, assert_same_loss_and_gradients, random_batch

ANCHORS = make_anchors(96, 128, (8, 16, 32), torch.device("cpu"))


def loss_image_by_image(predictions, faces, owners):
    sums, positives, with_landmarks = torch.zeros(3), 0, 0
    for image, (boxes, logits, landmarks) in enumerate(zip(*predictions, strict=True)):
        if not len(own := faces[owners == image]):
            continue
        iou = box_iou(own[:, :4], corners(ANCHORS[:, :2], ANCHORS[:, 2:]))
        best, chosen = iou.max(0)
        positive = best >= 0.35
        for face in iou.amax(1).argsort():
            if iou[face].max() >= 0.2:
                positive[iou[face].argmax()], chosen[iou[face].argmax()] = True, face
        entropy = F.cross_entropy(logits, positive.long(), reduction="none")
        targets, anchors = own[chosen[positive]], ANCHORS[positive]
        marked = targets[:, 4].isfinite()
        sums[0] += entropy[positive].sum() + entropy[~positive].sort(descending=True)[0][: 7 * len(targets)].sum()
        sums[1] += 2 * F.smooth_l1_loss(boxes[positive], encode_boxes(targets[:, :4], anchors), reduction="sum")
        codes = encode_landmarks(targets[marked, 4:], anchors[marked])
        sums[2] += F.smooth_l1_loss(landmarks[positive][marked], codes, reduction="sum")
        positives, with_landmarks = positives + len(targets), with_landmarks + int(marked.sum())
    return sums / torch.tensor([positives, positives, with_landmarks]).clamp(min=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("faces_per_image", [[2], [3, 0, 7], [150, 2]])
def test_batched_loss_and_gradients_equal_a_loop_over_images(faces_per_image, device):
    assert_same_loss_and_gradients(detection_loss, loss_image_by_image, faces_per_image, ANCHORS, device)


def test_the_losses_of_processes_add_up_to_the_whole_batchs():
    predictions, faces, owners = random_batch([2, 9], ANCHORS)
    counts, whole = [], detection_loss(predictions, ANCHORS, faces, owners)

    def share(image, total):
        own = Predictions(*(each[image, None] for each in predictions))
        return detection_loss(own, ANCHORS, faces[owners == image], 0 * owners[owners == image], total)

    for image in range(2):
        share(image, lambda count: counts.append(count) or count)
    torch.testing.assert_close(sum(share(image, lambda _: sum(counts)) for image in range(2)), whole)


def test_a_small_face_gets_its_best_anchor_only_from_an_iou_of_a_fifth():
    boxes = corners(torch.tensor([[20.0, 20], [60, 60]]), torch.tensor([[8.0], [7]]))
    matched = match(boxes, torch.tensor([0, 0]), ANCHORS, 1)[0]
    assert (matched[matched >= 0].tolist(), ANCHORS[matched >= 0].tolist()) == ([0], [[20, 20, 16]])


def test_missing_landmarks_mask_only_their_own_loss():
    predictions, faces, owners = random_batch([5], ANCHORS)
    before = detection_loss(predictions, ANCHORS, faces, owners)
    faces[:, 4:] = torch.nan
    assert detection_loss(predictions, ANCHORS, faces, owners).tolist() == [*before[:2].tolist(), 0]
    assert (before > 0).all()


def test_a_batch_without_faces_gives_every_parameter_a_zero_gradient():
    network, images = WeaveFace(SMALL), torch.randn(2, 3, 64, 64)
    loss = detection_loss(network(images), network.anchors(images), torch.zeros(0, 14), torch.zeros(0, dtype=int))
    loss.sum().backward()
    assert loss.tolist() == [0, 0, 0]
    assert all((each.grad == 0).all() for each in network.parameters())


def render_and_differentiate(device):
    predictions, faces, owners = random_batch([3, 5], ANCHORS)
    arguments = (torch.zeros(16, dtype=torch.int32), torch.tensor([[0, 4, 4, 4, 1]] * 2), torch.ones(2, 4, 3))
    pixels, windows, colours, faces, owners = (each.to(device) for each in (*arguments, faces, owners))
    predictions = Predictions(*(each.detach().to(device).requires_grad_() for each in predictions))

    def work():
        loss = detection_loss(predictions, make_anchors(96, 128, (8, 16, 32), faces.device), faces, owners)
        return render(pixels, windows, colours, 64), torch.autograd.grad(loss.sum(), predictions)[1]

    return work


def test_augmentation_and_loss_never_read_a_value():
    images, gradient = render_and_differentiate("meta")()  # Meta tensors have no values to read.
    assert (images.shape, gradient.shape) == ((2, 3, 64, 64), (2, len(ANCHORS), 2))


@pytest.mark.gpu
def test_augmentation_and_loss_never_wait_for_the_gpu():
    work = render_and_differentiate("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, gradient = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gradient.isfinite().all()


def test_a_crowd_is_matched_in_parts_with_the_same_result(monkeypatch):
    _, faces, owners = random_batch([90, 0, 60], ANCHORS)
    faces[100] = faces[149]
    whole, sizes = match(faces[:, :4], owners, ANCHORS, 3), []
    monkeypatch.setattr("weaveface.training.loss.PAIRS_AT_ONCE", 7 * len(ANCHORS))
    monkeypatch.setattr(
        "weaveface.training.loss.pairwise_iou", lambda *pair: sizes.append(len(pair[0])) or box_iou(*pair)
    )
    assert torch.equal(match(faces[:, :4], owners, ANCHORS, 3), whole)
    assert max(sizes) == 7
