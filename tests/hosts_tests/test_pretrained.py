import pytest
import segmentation_models_pytorch as smp
import torch
import transformers

from hosts_tests.support import calibrate, in_a_new_process, open_gates
from hosts_tests.tiny import DETR, TINY, TRANSFORMERS, WIDTHS, resnet, scores
from weave_fusion import FUSIONS, WMF, attach_neck, closed_gates, from_pretrained, remove_neck, swap_neck


def swapped(name, **options):
    return open_gates(swap_neck(TINY[name](), width=16, **options)).eval()


def assert_same_weights(loaded, model):
    assert repr(loaded) == repr(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with each model, swapped and with its neck removed again, and the scores that each should give."""
    torch.manual_seed(0)
    folder, images = tmp_path_factory.mktemp("saved"), torch.rand(4, 3, 64, 64)
    torch.save(images, folder / "images.pt")
    expected = {"woven": {}, "plain": {}}
    for name, build in TINY.items():
        host = calibrate(build(), images)
        before = scores(host, images)
        assert torch.equal(scores(swap_neck(host, width=16, scans=4), images), before)
        model = calibrate(open_gates(host), images)
        model.save_pretrained(folder / "woven" / name)
        expected["woven"][name] = scores(model, images).detach()
        with closed_gates(model):
            expected["plain"][name] = scores(model, images).detach()
        assert (expected["woven"][name] - expected["plain"][name]).abs().max() > 1e-3
        remove_neck(model).save_pretrained(folder / "plain" / name)
    return folder, expected


def test_a_new_process_loads_each_model_with_its_neck(saved):
    folder, expected = saved
    code = f"""
        from weave_fusion import from_pretrained
        outputs = {{name: from_pretrained("woven/" + name)(torch.load("images.pt")) for name in {list(TINY)}}}
        result = {{name: getattr(output, "logits", output) for name, output in outputs.items()}}
    """
    torch.testing.assert_close(in_a_new_process(code, folder), expected["woven"])


@pytest.mark.slow
def test_without_us_the_hosts_load_what_was_undone_and_refuse_the_rest(saved):
    folder, expected = saved
    code = f"""
        import json, pytest, transformers, segmentation_models_pytorch as smp
        result = {{}}
        for name in {list(TINY)}:
            config = json.load(open(f"plain/{{name}}/config.json"))
            assert "weave" not in str(config)
            if name.startswith("smp"):
                loaders, options = [smp, getattr(smp, config["_model_class"])], {{"strict": False}}
            else:
                task = "SemanticSegmentation" if name == "UperNet" else "ObjectDetection"
                loaders = [getattr(transformers, key) for key in ("AutoModelFor" + task, *config["architectures"])]
                options = {{"ignore_mismatched_sizes": True, "attn_implementation": "eager"}}
            for loader in loaders:
                with pytest.raises((ValueError, KeyError), match=r"load it with weave_fusion.from_pretrained"):
                    loader.from_pretrained("woven/" + name, **options)
            output = loaders[0].from_pretrained("plain/" + name)(torch.load("images.pt"))
            result[name] = getattr(output, "logits", output)
    """
    torch.testing.assert_close(in_a_new_process(code, folder, without_us=True), expected["plain"])


@pytest.mark.parametrize("name", ["RT-DETR", "smp FPN"])
def test_a_loaded_model_saves_again_and_can_be_undone(name, tmp_path):
    model = swapped(name)
    model.save_pretrained(tmp_path / "first")
    from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same_weights(loaded := from_pretrained(tmp_path / "second"), model)
    remove_neck(loaded).save_pretrained(tmp_path / "plain")
    assert_same_weights(type(model).from_pretrained(tmp_path / "plain"), remove_neck(model))


@pytest.mark.parametrize("name", ["UperNet", "smp FPN"])
def test_a_name_on_the_hub_is_found_in_its_cache(name, tmp_path):
    model, repository, commit = swapped(name), tmp_path / "models--owner--woven", "0" * 40
    model.save_pretrained(repository / "snapshots" / commit)
    options = {"revision": commit, "cache_dir": tmp_path, "local_files_only": True}
    assert_same_weights(from_pretrained("owner/woven", **options), model)


@pytest.mark.parametrize(
    ("model_class", "backbone"),
    [
        ("UperNetForSemanticSegmentation", {"model_type": "swin", "embed_dim": 24, "depths": [1] * 4}),
        ("UperNetForSemanticSegmentation", {"model_type": "convnext", "hidden_sizes": WIDTHS, "depths": [1] * 4}),
        ("DeformableDetrForObjectDetection", {"model_type": "timm_backbone", "backbone": "test_resnet"}),
    ],
)
def test_backbones_whose_weights_transformers_renames_come_back_whole(model_class, backbone, tmp_path):
    model_class = getattr(transformers, model_class)
    options = DETR if "Detr" in model_class.__name__ else {"hidden_size": 8, "use_auxiliary_head": False}
    config = model_class.config_class(backbone_config={**backbone, "out_indices": [2, 3, 4]}, **options)
    model_class(config).save_pretrained(tmp_path / "host")
    model = swap_neck(model_class.from_pretrained(tmp_path / "host"), width=16)
    model.save_pretrained(tmp_path / "woven")
    assert_same_weights(loaded := from_pretrained(tmp_path / "woven"), model)
    remove_neck(loaded).save_pretrained(tmp_path / "plain")
    assert_same_weights(model_class.from_pretrained(tmp_path / "plain"), remove_neck(model))


def test_options_reach_transformers(tmp_path):
    model = swapped("RT-DETR")
    model.save_pretrained(tmp_path / "inner", max_shard_size="100KB")
    options = {"subfolder": "inner", "dtype": torch.float64, "num_labels": 5, "ignore_mismatched_sizes": True}
    loaded = from_pretrained(tmp_path, **options)
    assert scores(loaded, torch.rand(1, 3, 64, 64).double()).shape == (1, 6, 5)
    assert_same_weights(loaded.model.encoder, model.model.encoder.double())


@pytest.mark.parametrize("name", ["UperNet", "smp FPN"])
def test_weights_that_do_not_fit_the_recorded_neck_are_refused(name, tmp_path):
    swapped(name).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"width": 16', '"width": 16, "num_layers": 2'))
    with pytest.raises((ValueError, RuntimeError), match=r"weave\.neck\.layers\.1"):
        from_pretrained(tmp_path)


def test_a_neck_attached_by_hand_is_saved_too(tmp_path):
    own = torch.nn.ModuleDict({"backbone": transformers.ResNetBackbone(resnet([3, 4]))})
    open_gates(attach_neck(own, [24, 32], after="backbone")).backbone.save_pretrained(tmp_path)
    assert_same_weights(from_pretrained(tmp_path), own.backbone)


def test_a_subclass_and_a_fusion_of_the_users(tmp_path, monkeypatch):
    class Mine(smp.FPN):
        def __init__(self, classes):
            super().__init__("tu-test_resnet", encoder_weights=None, classes=classes)

    with pytest.raises(TypeError, match=r"add it to weave_fusion.FUSIONS"):
        swap_neck(model := Mine(2), fusion=WMF)
    monkeypatch.setitem(FUSIONS, "mine", WMF)
    swap_neck(model, fusion="mine").save_pretrained(tmp_path)
    with pytest.raises(TypeError, match=r"saved from Mine.*pass model_class"):
        from_pretrained(tmp_path)
    assert_same_weights(from_pretrained(tmp_path, Mine), model)


def test_a_folder_without_a_neck_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        from_pretrained(tmp_path / "missing")
    TRANSFORMERS["UperNet"]().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no WMF neck"):
        from_pretrained(tmp_path)
