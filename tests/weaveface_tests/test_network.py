from itertools import product

import pytest
import torch

from weave_fusion import FUSIONS, NECKS
from weave_fusion.modules.deformable import deformable_sample
from weaveface import Config, InputError, WeaveFace
from weaveface.authors import from_authors_state
from weaveface.model.anchors import decode_boxes, decode_landmarks, encode_boxes, encode_landmarks, make_anchors
from weaveface.model.pixels import Normalize
from weaveface.summary import stage_costs
from weaveface_tests.helpers import relative_error, run

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_each_stage_matches_the_authors(golden, authors_state, layout, device):
    """Stage by stage, because the golden's random neck turns a last-bit change of its input into 1e-4."""
    network = from_authors_state(authors_state).eval().to(device)
    given = golden["image"].to(device, memory_format=layout)
    for name, stage in list(network.named_children())[:-1]:
        expected = [golden[f"tap/{name}/{level}"].to(device, memory_format=layout) for level in range(3)]
        assert max(map(relative_error, stage(given), expected)) < 1e-4, name
        given = expected


def test_matches_the_authors_end_to_end_at_every_tap(golden, authors_state):
    """In float64, so that the only rounding is the file's own, which its random neck raises to 4e-5."""
    network, actual = from_authors_state(authors_state).eval().double(), {}
    for name, stage in network.named_children():
        stage.register_forward_hook(
            lambda _, __, maps, name=name: actual.update({f"tap/{name}/{level}": x for level, x in enumerate(maps)})
        )

    def go_on_from_the_files_last_bits(_, __, maps):
        """Processors round convolutions in their own ways, and the golden's random neck would make that 2e-4."""
        exact = [golden[f"tap/backbone/{level}"].double() for level in range(3)]
        assert max(map(relative_error, maps, exact)) < 1e-5
        return exact

    network.backbone.register_forward_hook(go_on_from_the_files_last_bits)
    with torch.no_grad():
        actual.update(network(golden["image"].double())._asdict())
    compared = [key for key in golden if key != "image" and not key.startswith("state/")]
    assert len(compared) == 21
    for key in compared:
        assert relative_error(actual[key], golden[key]) < 1e-4, key


@pytest.mark.parametrize(
    ("config", "authors_parameters", "gmacs"),
    [
        (Config(), 344_176, 1.113),
        (Config(divisor=1), 509_296, 1.901),
        (Config(divisor=4), 291_568, 0.832),
        (Config(scans=1), 323_440, 0.945),
        (Config(scans=4), 385_648, 1.450),
    ],
)
def test_variants_cost_what_the_authors_do(config, authors_parameters, gmacs):
    parameters, macs = map(sum, zip(*stage_costs(WeaveFace(config), 640, 480).values(), strict=True))
    assert parameters == authors_parameters - 1_216
    unused_projection = 40 * 30 * 16 * 64
    assert round((macs + unused_projection) / 1e9, 3) == gmacs


def test_mobilenet_has_the_papers_size():
    network = WeaveFace(Config(backbone="mobilenetv1_025"))
    unused_projection = 128 * 64 + 3 * 64
    assert round((sum(map(torch.numel, network.parameters())) + unused_projection) / 1e6, 3) == 0.566


def test_summary_command():
    output = run("summary").stdout
    for figure in ("49,976", "79,593", "342,960", "0.344 M", "1.159"):
        assert figure in output


@pytest.mark.parametrize(
    "options",
    [{"neck": neck} for neck in NECKS]
    + [{"fusion": fusion} for fusion in FUSIONS]
    + [{"backbone": name} for name in ("mobilenetv1_025", "test_resnet", "test_convnext", "test_mambaout")],
    ids=str,
)
def test_every_part_plugs_in_and_learns(options):
    network, images = WeaveFace(Config(layers=1, **options)), 50 * torch.randn(2, 3, 45, 70)
    predictions = network(images)
    assert [each.shape for each in predictions] == [(2, len(network.anchors(images)), n) for n in (4, 2, 10)]
    sum(each.square().mean() for each in predictions).backward()
    assert [name for name, each in network.named_parameters() if each.grad is None] == []


@torch.no_grad()
def test_a_backbone_built_for_one_size_takes_others():
    network = WeaveFace(Config(backbone="efficientformerv2_s0", neck="fpn")).eval()
    images = 50 * torch.randn(1, 3, 100, 250)
    assert network(images).boxes.shape == (1, len(network.anchors(images)), 4)
    whole, first_tile = network.backbone(images)[0], network.backbone(images[..., :224])[0]
    assert relative_error(whole[..., :28], first_tile) < 1e-4


def test_timm_backbones_get_the_pixels_they_were_trained_on():
    backbone, seen = WeaveFace(Config(backbone="resnet10t", neck="fpn")).backbone.eval(), []
    backbone.features.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    rgb = torch.randint(256, (1, 96, 96, 3), dtype=torch.uint8)
    backbone(Normalize()(rgb))
    expected = (rgb / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(seen[0], expected.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "hf-hub:someone/resnet18"}, "unknown backbone"),
        ({"backbone": "test_vit"}, "no pyramid"),
        ({"neck": "fnp"}, "unknown neck"),
        ({"fusion": "wave"}, "wave"),
        ({"width": 80}, "multiple of 64"),
        ({"scans": 3}, "scans"),
        ({"divisor": 0}, "divisor"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        WeaveFace(Config(**options))


@pytest.mark.parametrize("size", [(1, 1), (7, 65), (33, 2)])
@pytest.mark.parametrize("backbone", ["eresnet", "inception_v3"])
def test_any_size(backbone, size):
    network, images = WeaveFace(Config(backbone, "fpn")).eval(), torch.randn(1, 3, *size)
    boxes = network(images).boxes
    assert boxes.shape == (1, len(network.anchors(images)), 4)
    assert boxes.isfinite().all()


def test_input_is_bgr_less_the_mean():
    assert Normalize()(torch.tensor([[[[200, 100, 0]]]], dtype=torch.uint8)).flatten().tolist() == [-104, -17, 77]


def test_anchors_and_their_codes():
    anchors = make_anchors(9, 17, (8, 16, 32), torch.device("cpu"))
    assert len(anchors) == 2 * (2 * 3 + 1 * 2 + 1)
    assert anchors[[0, 1, 2, 6, 12, -1]].tolist() == [
        [4, 4, 16], [4, 4, 32], [12, 4, 16], [4, 12, 16], [8, 8, 64], [16, 16, 512]
    ]  # fmt: skip
    box, landmarks, anchor = torch.tensor([[0.0, -12, 16, 20]]), torch.tensor([[8.0, 2] * 5]), anchors[:1]
    torch.testing.assert_close(encode_boxes(box, anchor), torch.tensor([[2.5, 0, 0, 3.4657359]]))
    torch.testing.assert_close(encode_landmarks(landmarks, anchor), torch.tensor([[2.5, -1.25] * 5]))
    torch.testing.assert_close(decode_boxes(encode_boxes(box, anchor), anchor), box)
    torch.testing.assert_close(decode_landmarks(encode_landmarks(landmarks, anchor), anchor), landmarks)


def sample_by_definition(values, offsets, weights):
    """Bilinear sampling as a sum over all pixels under a tent."""
    _, height, width, _, _ = values.shape
    result = torch.zeros_like(values)
    for y, x, point in product(range(height), range(width), range(9)):
        dx, dy = offsets[:, y, x, :, point, :, None].unbind(-2)
        across = (1 - (x + point // 3 - 1 + dx - torch.arange(width)).abs()).relu()
        down = (1 - (y + point % 3 - 1 + dy - torch.arange(height)).abs()).relu()
        result[:, y, x] += torch.einsum("bg,bgh,bgw,bhwgc->bgc", weights[:, y, x, :, point], down, across, values)
    return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(3, 4), (1, 1)])
def test_deformable_sampling_and_its_gradients(size, device):
    inputs = [torch.randn(2, *size, 2, *rest).double().requires_grad_() for rest in ((3,), (9, 2), (9,))]
    actual, expected = deformable_sample(*(x.to(device) for x in inputs)).cpu(), sample_by_definition(*inputs)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (actual, expected)))


def test_deformable_sampling_keeps_its_place_in_half_precision():
    inputs = [torch.randn(1, 2, 600, 1, *rest).bfloat16() for rest in ((4,), (9, 2), (9,))]
    with torch.autocast("cpu"):
        actual = deformable_sample(*inputs)
    assert torch.equal(actual, deformable_sample(*(x.float() for x in inputs)).bfloat16())
