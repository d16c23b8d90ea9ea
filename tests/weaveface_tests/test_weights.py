import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import weaveface
from weaveface import Config, InputError, Recipe, WeaveFace
from weaveface.storage import restore_optimizer
from weaveface.training.checkpoint import read_checkpoint
from weaveface.training.optimizer import build_optimizer
from weaveface.training.recipes import Quick
from weaveface_tests.helpers import SMALL, relative_error

# Users keep these files. A change that fails here needs a new format version, and a reader for this one.
HEADER_V1 = """{"format_version": 1, "config": {"backbone": "eresnet", "neck": "bifpn", "fusion": "weave",
    "width": 64, "layers": 3, "divisor": 2, "scans": 2, "init": "paper"}}"""
RUN_V1 = """{"recipe": {"epochs": 450, "minutes": null, "batch_size": 32, "size": 640, "lr": 0.001,
    "weight_decay": 0.01, "decay_scans": true, "crop_scales": [0.3, 0.45, 0.6, 0.8, 1.0], "pretrained": false,
    "seed": 0}, "run": {"data": "abc", "step": 7, "seconds": 1.5, "scaler": {},
    "losses": [{"epoch": 1.0, "class": 3.0, "box": 2.0, "landmarks": 1.0}], "validations": []}}"""
NAMES_AND_SHAPES_V1 = "434cda8e749ddc57"


def test_weights_format_1(tmp_path):
    weaveface.save(WeaveFace(), tmp_path / "w.safetensors")
    with safe_open(tmp_path / "w.safetensors", "pt") as file:
        assert json.loads(file.metadata()["weaveface"]) == json.loads(HEADER_V1)
        layout = [(name, file.get_slice(name).get_shape()) for name in sorted(file.keys())]
    assert hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:16] == NAMES_AND_SHAPES_V1


def test_checkpoint_format_1(tmp_path):
    network, path = WeaveFace(), tmp_path / "checkpoint.safetensors"
    moments = {"step": torch.tensor(7.0), "exp_avg": torch.randn(32), "exp_avg_sq": torch.rand(32)}
    tensors = network.state_dict() | {f"optimizer/heads.0.bias/{kind}": value for kind, value in moments.items()}
    save_file(tensors, path, {"weaveface": json.dumps(json.loads(HEADER_V1) | json.loads(RUN_V1))})
    checkpoint, optimizer = read_checkpoint(path, Config(), Recipe(), "abc"), build_optimizer(network, Recipe())
    restore_optimizer(optimizer, network, checkpoint.moments)
    assert (checkpoint.state.step, checkpoint.state.seconds) == (7, 1.5)
    torch.testing.assert_close(optimizer.state[network.heads[0].bias], moments)
    torch.testing.assert_close(weaveface.load(path).state_dict(), network.state_dict())


def test_a_quick_checkpoint_of_format_1(tmp_path):
    network, path, header = WeaveFace(), tmp_path / "checkpoint.safetensors", json.loads(RUN_V1)
    header["recipe"] |= {"name": "quick", "size": 480, "decay_scans": False}
    header["run"] |= {"start": "def"}
    moments = {"step": torch.tensor(0.0), "exp_avg": torch.randn(32, 64, 1, 1)}
    tensors = {f"optimizer/shuffle.0.reduce.conv.weight/{kind}": value for kind, value in moments.items()}
    save_file(network.state_dict() | tensors, path, {"weaveface": json.dumps(json.loads(HEADER_V1) | header)})
    recipe = Recipe(name="quick", size=480, decay_scans=False)
    optimizer = Quick(network, recipe).optimizer
    restore_optimizer(optimizer, network, read_checkpoint(path, Config(), recipe, "abc", "def").moments)
    torch.testing.assert_close(optimizer.state[network.shuffle[0].reduce.conv.weight], moments)


def test_round_trip_keeps_the_architecture(tmp_path):
    network = WeaveFace(Config("test_resnet", "panet", "sum_ss2d", width=128, layers=2, divisor=4, scans=4))
    weaveface.save(network.to(memory_format=torch.channels_last), str(tmp_path / "w.safetensors"))
    loaded = weaveface.load(str(tmp_path / "w.safetensors"))
    assert (loaded.config, loaded.training) == (network.config, False)
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_authors_checkpoint(golden, authors_state, tmp_path, prefix):
    torch.save({prefix + key: value for key, value in authors_state.items()}, tmp_path / "Final.PTH")
    assert relative_error(weaveface.load(tmp_path / "Final.PTH")(golden["image"]).logits, golden["logits"]) < 1e-4


def test_an_incomplete_authors_checkpoint_is_refused(authors_state, tmp_path):
    torch.save({key: value for key, value in authors_state.items() if "ccpm2_cs.3" not in key}, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"Missing key.*shuffle\.1\.depthwise"):
        weaveface.load(tmp_path / "w.pth")


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_not_run(tmp_path):
    torch.save({"weight": TouchesWhenUnpickled(tmp_path / "ran")}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="not safe to load"):
        weaveface.load(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"hello world", b"PK\x03\x04 cut short"])
def test_damaged_files_are_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        weaveface.load(tmp_path / name)


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "not a WeaveFace"), ({"weaveface": '{"format_version": 2}'}, "upgrade")]
)
def test_foreign_and_newer_files_are_refused(tmp_path, metadata, message):
    save_file({"x": torch.zeros(1)}, tmp_path / "w.safetensors", metadata)
    with pytest.raises(InputError, match=message):
        weaveface.load(tmp_path / "w.safetensors")


def test_nan_weights_are_refused(tmp_path):
    network = WeaveFace(SMALL)
    network.heads[0].bias.data[0] = torch.nan
    weaveface.save(network, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match="NaN"):
        weaveface.load(tmp_path / "w.safetensors")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("disk full")

    (tmp_path / "w.safetensors").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        weaveface.save(WeaveFace(SMALL), tmp_path / "w.safetensors")
    assert (tmp_path / "w.safetensors").read_bytes() == b"old"
