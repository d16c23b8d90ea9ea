"""Loading a host's weights after the swap, the optimizer, the other tasks, and several processes."""

import pytest
import torch

from helpers import perturbed, slow
from hosts_tests.support import MODES, QUICK, calibrate, open_gates
from weave_fusion import no_decay_parameters, remove_neck, swap_neck, wmf_share
from weave_fusion.hosts.gated import gates_of

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")
ONE_STEP = {"epochs": 1, "optimizer": "AdamW", "lr0": 1e-3, "warmup_epochs": 0, "project": "runs", **QUICK}


def stopped(model, event, **options):
    """The trainer of a run that ends at the event."""

    def interrupt(trainer):
        raise KeyboardInterrupt

    model.add_callback(event, interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.train(**options)
    return model.trainer


def assert_same_head_and_stem(network, host):
    for layer in (0, -1):
        torch.testing.assert_close(network.model[layer].state_dict(), host.model[layer].state_dict(), rtol=0, atol=0)


@pytest.fixture
def host(ultralytics):
    model = ultralytics.YOLO("yolo11n.yaml")
    model.model = perturbed(type(model.model)("yolo11n.yaml", nc=2, verbose=False))
    model.save("host.pt")
    return ultralytics.YOLO("host.pt").model


@pytest.mark.parametrize("mode", MODES)
def test_load_carries_the_head_into_a_swapped_model_and_back(ultralytics, host, mode):
    model = swap_neck(type(host)(host.yaml, verbose=False), mode=mode, num_layers=1)
    keys = list(host.state_dict())
    model.load(host)
    assert_same_head_and_stem(model, host)
    assert list(host.state_dict()) == keys
    plain = type(host)(host.yaml, verbose=False)
    plain.load({"model": model})
    assert_same_head_and_stem(plain, host)


def test_a_yolo_object_loads_what_its_host_would(ultralytics, host):
    models = []
    for prepare in (lambda model: model, swap_neck):
        models.append(prepare(ultralytics.YOLO("yolo11n.yaml")).load("host.pt").model.eval())
    plain, swapped = (model.model[-1].state_dict() for model in models)
    loaded = [key for key, value in host.model[-1].state_dict().items() if torch.equal(plain[key], value)]
    assert len(loaded) > 100
    assert all(torch.equal(swapped[key], plain[key]) for key in loaded)


def test_pretrained_carries_the_head_into_the_trainers_model(ultralytics, host, yolo_data):
    model = swap_neck(ultralytics.YOLO("yolo11n.yaml"))
    network = stopped(model, "on_train_start", data=yolo_data(), pretrained="host.pt", **ONE_STEP).model
    assert len(gates_of(network)) == 3
    assert_same_head_and_stem(network, host)


def decay_by_name(trainer):
    groups = trainer.optimizer.param_groups
    by_weight = {weight: (group["weight_decay"], group["lr"]) for group in groups for weight in group["params"]}
    assert sum(len(group["params"]) for group in groups) == len(list(trainer.model.parameters()))
    return {name: by_weight[weight] for name, weight in trainer.model.named_parameters()}


@pytest.mark.parametrize("optimizer", ["AdamW", "MuSGD"])
def test_the_optimizer_spares_what_asks_for_it(ultralytics, yolo_data, optimizer):
    options = {**ONE_STEP, "data": yolo_data(), "optimizer": optimizer}
    trainer = stopped(swap_neck(ultralytics.YOLO("yolo11n.yaml")), "on_train_start", **options)
    settings, spared = decay_by_name(trainer), no_decay_parameters(trainer.model)
    assert len(spared) == 3 + 4 * 4
    assert {settings[name] for name in spared} == {(0, 1e-3)}
    assert {settings[name] for name in settings if name.endswith("mix.weight")} == {(5e-4, 1e-3)}


def test_a_run_that_began_with_the_stock_groups_resumes_with_them(ultralytics, yolo_data, monkeypatch):
    model, base = swap_neck(ultralytics.YOLO("yolo11n.yaml")), ultralytics.engine.trainer.BaseTrainer
    with monkeypatch.context() as patch:
        patch.setattr(base, "build_optimizer", base.build_optimizer.__wrapped__)
        first = stopped(model, "on_model_save", **{**ONE_STEP, "data": yolo_data(), "epochs": 2})
    resumed = stopped(ultralytics.YOLO(first.last), "on_train_start", resume=True)
    assert resumed.start_epoch == 1
    assert decay_by_name(resumed) == decay_by_name(first)


@pytest.mark.parametrize("name", [*map(slow, ("yolo11n-seg", "yolo11n-pose", "yolo11n-obb")), "yolo26n-seg"])
def test_every_task_keeps_its_outputs_trains_and_is_undone(ultralytics, yolo_data, name):
    model, images = ultralytics.YOLO(f"{name}.yaml"), torch.rand(2, 3, 64, 64)
    before = calibrate(model.model, images)(images)
    torch.testing.assert_close(swap_neck(model).model(images), before, rtol=0, atol=0)
    model.train(data=yolo_data(model.task), **ONE_STEP)
    assert wmf_share(model, images)[0] > 0
    found = model.predict("images/0.png", imgsz=64, conf=0, device="cpu")[0]
    if model.task == "segment":  # It drops boxes with empty masks, which may be all that one step of training gives.
        assert found.boxes.data.shape[1] == 6
        assert all(x.isfinite().all() for x in model.model(images)[0])
    else:
        assert len(getattr(found, {"pose": "keypoints", "obb": "obb"}[model.task]))
    assert not any("weave" in key for key in remove_neck(model).state_dict())


@pytest.mark.slow
def test_two_processes_train_one_neck(ultralytics, yolo_data):
    from hosts_tests.cpu_workers import TwoWorkers

    model = swap_neck(ultralytics.YOLO("yolo11n.yaml"))
    start = {name: weight.detach().clone() for name, weight in open_gates(model.model).named_parameters()}
    model.train(TwoWorkers, data=yolo_data(), **ONE_STEP)
    first, second = (torch.load(model.trainer.save_dir / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    moved = [(first[name] - start[name]).abs().max() for name in first if name.endswith("mix.weight")]
    # One AdamW step moves a weight by at most the rate: so these are the swapped weights, trained.
    assert 5e-4 < max(moved) < 1.2e-3
    assert len(gates_of(model)) == 3
