from copy import deepcopy

import pytest
import torch
import transformers

from helpers import slow
from hosts_tests.support import without_gradient
from hosts_tests.tiny import DETR, TRANSFORMERS, detector, labels_for, resnet
from weave_fusion import WMF, from_pretrained, remove_neck, swap_neck
from weave_fusion.hosts.gated import gates_of


def collate(examples):
    images, labels = zip(*((example["pixel_values"], example["labels"]) for example in examples), strict=True)
    return {"pixel_values": torch.stack(images), "labels": labels if type(labels[0]) is dict else torch.stack(labels)}


def trainer_for(model, name, folder):
    examples = [{"pixel_values": torch.rand(3, 64, 64), "labels": labels_for(name)}] * 2
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, save_steps=2, learning_rate=1e-3, use_cpu=True, report_to=[], disable_tqdm=True
    )
    return transformers.Trainer(model, arguments, collate, examples)


@pytest.mark.parametrize("name", [x if x in ("RT-DETR", "UperNet") else slow(x) for x in TRANSFORMERS])
def test_their_trainer_trains_saves_and_resumes_the_neck(name, tmp_path):
    model = swap_neck(TRANSFORMERS[name](), width=16)
    mixes = {wmf.mix.weight: wmf.mix.weight.clone() for wmf in model.modules() if isinstance(wmf, WMF)}
    trainer_for(model, name, tmp_path).train()
    assert len(mixes) == 4
    assert not any(torch.equal(*pair) for pair in mixes.items())
    assert all(gate.weight.any() for gate in gates_of(model))
    torch.testing.assert_close(
        from_pretrained(tmp_path / "checkpoint-3").state_dict(), model.state_dict(), rtol=0, atol=0
    )

    resumed, at_start = swap_neck(TRANSFORMERS[name](), width=16), {}

    class Watcher(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            at_start.update(deepcopy(resumed.state_dict()))

    trainer = trainer_for(resumed, name, tmp_path / "again")
    trainer.add_callback(Watcher)
    trainer.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    torch.testing.assert_close(at_start, from_pretrained(tmp_path / "checkpoint-2").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_every_new_weight_gets_a_gradient_as_ddp_demands(name):
    model = swap_neck(TRANSFORMERS[name](), width=16)
    model(**collate([{"pixel_values": torch.rand(3, 64, 64), "labels": labels_for(name)}] * 2)).loss.backward()
    assert [key for key in without_gradient(model) if ".weave." in key] == []


def test_other_forms_of_output_pass_through():
    model, images = TRANSFORMERS["RT-DETR"]().eval(), torch.rand(1, 3, 64, 64)
    model.set_attn_implementation("eager")
    forms = [{"return_dict": False}, {"output_hidden_states": True, "output_attentions": True}]
    before = [model(images, **form) for form in forms]
    swap_neck(model)
    torch.testing.assert_close([model(images, **form) for form in forms], before, rtol=0, atol=0)


def test_a_config_that_other_models_share_is_left_alone():
    model = TRANSFORMERS["RT-DETR"]()
    shared, before = model.config, model.config.to_dict()
    swap_neck(model)
    assert shared.to_dict() == before
    assert model.config is model.model.encoder.config is not shared
    assert remove_neck(model).config.to_dict() == before


def test_models_without_a_pyramid_are_refused_with_the_reason():
    with pytest.raises(TypeError, match=r"no feature pyramid in this DetrForObjectDetection.*single map"):
        swap_neck(detector("DetrForObjectDetection", **DETR))
    config = transformers.DeformableDetrConfig(backbone_config=resnet([4]), num_feature_levels=1, **DETR)
    with pytest.raises(TypeError, match=r"no pyramid.*gives 1"):
        swap_neck(transformers.DeformableDetrModel(config))


def test_a_release_that_would_drop_the_neck_is_refused(monkeypatch):
    model = TRANSFORMERS["UperNet"]()
    monkeypatch.setattr("transformers.__version__", "4.57.0")
    with pytest.raises(RuntimeError, match=r"found 4.57.0"):
        swap_neck(model)
    assert not hasattr(model.decode_head, "weave")
