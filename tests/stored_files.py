"""`store` writes one file of each kind, and `open` reads them. Both save what they compute from the files.

It runs on the release of format version 1 too.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

with patch("torch.jit.script", lambda function: function, create=True):  # The release does not do this itself.
    from effdet import create_model

import torch
from accelerate import Accelerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from ultralytics import YOLO

import weave_fusion as wf
import weaveface
from examples.efficientdet import training as efficientdet
from examples.efficientdet.checkpoint import Checkpoint
from examples.efficientdet.coco import read_labels
from examples.efficientdet.model import Architecture
from helpers import perturbed, pyramid
from hosts_tests.support import calibrate, open_gates
from weaveface.settings import Execution
from weaveface.training.dataset import read_examples
from weaveface.training.loop import Trainer


def joined(outputs):
    return torch.cat([x.detach().flatten().float() for x in torch.utils._pytree.tree_leaves(outputs)])


def state_dicts(stores):
    maps, images = pyramid([4, 4], 5, 6), torch.rand(1, 3, 128, 128)
    models = {f"{neck}, {fusion}": (wf.NECKS[neck]([4, 4], 8, fusion=fusion), maps)
              for neck in ("bifpn", "fpn", "panet")
              for fusion in ("weave", "sum", "sum_ss2d", "concat_ss2d", "cross_attention")}  # fmt: skip
    for mode in ("gated", "replace"):
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, returned_layers=[3, 4])
        detector = create_model("efficientdet_d0", pretrained_backbone=False, image_size=(128, 128), num_classes=1)
        models |= {f"{type(x).__name__}, {mode}": (wf.swap_neck(x, mode=mode), images) for x in (backbone, detector)}
    for name, (model, inputs) in models.items():
        if stores:
            torch.save(open_gates(perturbed(model) if inputs is maps else model).state_dict(), f"{name}.pt")
        model.load_state_dict(torch.load(f"{name}.pt"))
        yield name, joined(model.eval()(inputs))


def ultralytics_pickle(stores):
    images = torch.rand(4, 3, 64, 64)
    if stores:
        yolo = wf.swap_neck(YOLO("yolo11n.yaml"))
        calibrate(open_gates(yolo.model), images)
        yolo.save("yolo.pt")
    yield "Ultralytics", YOLO("yolo.pt").model.eval()(images)[1]["scores"]


class InterruptedTrainer(Trainer):
    def _save(self):
        super()._save()
        raise KeyboardInterrupt


def weaveface_runs(stores, labels):
    """The checkpoint is of the first of two steps, so the second shows the optimiser's state.

    The rate is small, since Adam makes a whole step of a gradient that is only rounding.
    """
    examples, images = read_examples(Path(labels), None)[0], 50 * torch.randn(1, 3, 48, 64)
    config, execution = weaveface.Config(neck="fpn", scans=1), Execution(cpu=True, workers=0, save_seconds=0)
    for name in ("paper", "quick"):
        recipe, resumed = (
            weaveface.Recipe.named(name, epochs=1, batch_size=2, size=72, lr=1e-5),
            Path(f"{name}-{stores}"),
        )
        if stores:
            with suppress(KeyboardInterrupt):
                InterruptedTrainer(examples, Path(name), config, recipe, execution).run()
        yield f"{name} weights", joined(weaveface.load(f"{name}/weights.safetensors")(images))
        trainer = Trainer(examples, shutil.copytree(name, resumed), config, recipe, execution)
        yield f"{name} resumed", joined(weaveface.load(trainer.run())(images))
        # DCNv3's points start on whole pixels, where rounding decides which side's slope their offsets get.
        states = [trainer.optimizer.state[x] for key, x in trainer.network.named_parameters() if "offset" not in key]
        for kind in ("exp_avg", "exp_avg_sq", "step"):
            yield f"{name} {kind}", joined([state[kind] for state in states if kind in state])


def efficientdet_run(stores, data):
    def trainer():
        labels = read_labels(Path(data), None, 4)
        recipe = efficientdet.Recipe(4, 2, 4, "momentum", 1e-4, 4e-5, 1.0, 1.0, 0)
        architecture = Architecture(list(labels.category_ids), "gated", 128)
        return efficientdet.Trainer(labels, architecture, recipe, Accelerator(cpu=True), False, 0)

    if stores:
        next(trainer().epochs(Path("first.safetensors")))
    resumed = trainer()
    resumed.resume(Checkpoint.load(Path("first.safetensors")))
    yield "EfficientDet loss", torch.tensor(list(resumed.epochs(Path("second.safetensors"))))
    for group, tensors in Checkpoint.load(Path("second.safetensors")).groups.items():
        yield f"EfficientDet {group}", joined([tensors[name] for name in sorted(tensors)])


if __name__ == "__main__":
    action, files, labels, coco = sys.argv[1:]
    stores, results = action == "store", {"code": wf.__file__}
    # The release would first compile its kernels.
    parts = [("reference" if stores else "auto", part(stores)) for part in (state_dicts, ultralytics_pickle)]
    parts += [("reference", weaveface_runs(stores, labels)), ("reference", efficientdet_run(stores, coco))]
    for backend, part in parts:
        torch.manual_seed(0)
        with wf.use_backend(backend):
            results.update(part)
    torch.save(results, Path(files) / f"{action}.pt")
