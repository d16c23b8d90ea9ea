"""Ultralytics' YOLO models.

Their trainer rebuilds a model from its `yaml` description and copies over the weights whose names match. So the new
layers go into that description too, in a form that the stock parser builds, so that any process that can
unpickle the model can also train it. Checkpoints name the classes here, which must not move.
"""

import pickle
from collections import OrderedDict
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from weave_fusion.hosts.common import host_of, placed_like
from weave_fusion.hosts.gated import FittedNeck, GatedNeck
from weave_fusion.hosts.ultralytics_patches import SPARED, patch_ultralytics

# Older releases may start multi-GPU training from the original file, which would lose the neck without a word.
OLDEST_RELEASE = "8.4.190"
PROBE_SIDE = 256  # Every model takes it: Ultralytics finds the strides at this size.


class Sources(tuple[int, ...]):
    """The layers that feed the neck. The parser looks up an outside layer's width by one index, so this is one too."""

    def __index__(self) -> int:
        return self[0]


class Blueprint(OrderedDict[str, Any]):
    """A neck's arguments. `nn.Sequential`, which the parser can build, reads its `items` and so gets a fresh neck."""

    def __init__(self, *args: Any, **arguments: Any) -> None:
        super().__init__(*args, **arguments)
        patch_ultralytics()  # Every process that holds a swapped model comes by here, also one that only unpickles it.

    def items(self) -> Any:
        arguments = dict(self)
        return {"weave": (GatedNeck if arguments.pop("gated") else FittedNeck)(**arguments)}.items()

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return Blueprint, (dict(self),)

    def __repr__(self) -> str:
        return f"Blueprint({dict(self)})"


def _output_shapes(network: Any) -> dict[int, torch.Size]:
    """The `[C, H, W]` of each layer ahead of the head that gives one map. A copy runs, so that nothing changes."""
    shapes = {}

    def record(layer: Any, _: object, output: object) -> None:
        if isinstance(output, Tensor):
            shapes[layer.i] = output.shape[1:]

    probe = deepcopy(network).eval()
    del probe.model[-1]
    for layer in probe.model:
        layer.register_forward_hook(record)
    with torch.no_grad():
        probe(next(probe.parameters()).new_zeros(1, probe.yaml.get("channels", 3), PROBE_SIDE, PROBE_SIDE))
    return shapes


def _plan(network: Any, gated: bool, options: dict[str, Any]) -> tuple[int, Sources, Blueprint, list[int]]:
    """How many layers stay, which of them feed the neck, the neck, and the widths that the head expects."""
    head, shapes = network.model[-1], _output_shapes(network)
    head_sources = [source % head.i for source in head.f]
    widths = [shapes[source][0] for source in head_sources]
    if gated:
        return head.i, Sources(head_sources), Blueprint(gated=True, channels=widths, **options), widths
    depth = len(network.yaml["backbone"])
    last_of_size = {shape[1:]: index for index, shape in shapes.items() if index < depth}
    if any(shapes[source][1:] not in last_of_size for source in head_sources):
        raise ValueError("This model's head reads a stride that its backbone does not have: use mode='gated'.")
    sources = Sources(last_of_size[shapes[source][1:]] for source in head_sources)
    in_channels = [shapes[source][0] for source in sources]
    return depth, sources, Blueprint(gated=False, in_channels=in_channels, out_channels=widths, **options), widths


def _swap_network(network: Any, gated: bool, options: dict[str, Any]) -> None:
    from ultralytics.nn.modules import Index
    from ultralytics.utils.torch_utils import initialize_weights

    kept, sources, blueprint, widths = _plan(network, gated, options)
    neck = nn.Sequential(blueprint)
    initialize_weights(neck)  # Sets BatchNorm's eps, as every rebuild will.
    added: list[Any] = [neck, *(Index(level) for level in range(len(widths)))]
    rows = [[sources, 1, "nn.Sequential", [blueprint]]]
    rows += [[kept, 1, "Index", [width, level]] for level, width in enumerate(widths)]
    for index, (layer, row) in enumerate(zip(added, rows, strict=True), kept):
        placed_like(layer, network)
        layer.i, layer.f, layer.type = index, row[0], row[2]
        layer.np = sum(parameter.numel() for parameter in layer.parameters())
    _rewire(network, kept, added, rows, list(range(kept + 1, kept + len(added))))


def _rewire(network: Any, kept: int, added: list[Any], rows: list[Any], head_sources: list[int]) -> None:
    """Leaves the first `kept` layers, the added ones and the head, in the network and in its description."""
    head, yaml = network.model[-1], network.yaml
    head.i, head.f = kept + len(added), head_sources
    kept_rows = yaml["head"][: kept - len(yaml["backbone"])]
    network.yaml = {**yaml, "head": [*kept_rows, *rows, [list(head_sources), *yaml["head"][-1][1:]]]}
    network.yaml.pop(SPARED, None)
    read = {source for layer in added for source in ([layer.f] if isinstance(layer.f, int) else layer.f)}
    network.save = sorted({*(index for index in network.save if index < kept), *read, *head_sources})
    del network.model[kept:]
    network.model.extend([*added, head])


def is_yolo_object(module: nn.Module) -> bool:
    """Whether it is the wrapper with `train`, `val` and `predict`, and not the network inside."""
    return host_of(module) == "ultralytics" and "predictor" in vars(module)


def _refresh(yolo: Any) -> None:
    yolo.predictor = None  # It holds the model as it was.
    # Without a checkpoint `train` builds the original YAML file, and with an old optimizer it resumes the old model.
    yolo.ckpt = {"model": yolo.model, "train_args": (yolo.ckpt or {}).get("train_args", {})}


def swap(model: Any, gated: bool, **options: Any) -> None:
    from ultralytics import __version__
    from ultralytics.engine.model import Model
    from ultralytics.nn.modules import Detect
    from ultralytics.nn.tasks import DetectionModel, WorldModel, YOLOEModel
    from ultralytics.utils.checks import check_version

    if not check_version(__version__, f">={OLDEST_RELEASE}"):
        raise RuntimeError(f"swap_neck needs ultralytics {OLDEST_RELEASE} or later, found {__version__}: upgrade it.")
    network: Any = model.model if isinstance(model, Model) else model
    is_yolo = isinstance(network, DetectionModel) and any(isinstance(layer, Detect) for layer in network.modules())
    if not is_yolo or isinstance(network, WorldModel | YOLOEModel):
        raise TypeError(
            f"swap_neck takes a YOLO detection model from a .pt or .yaml file, got {type(network).__name__}. "
            "Classifiers, RT-DETR, YOLO-World, YOLOE and exported models have no neck that it can swap."
        )
    if network is model and hasattr(network, "task") and not getattr(network, "pt_path", None):
        raise TypeError(
            "This model belongs to a YOLO object whose train() would build its YAML file again, without the new neck. "
            "Pass that object instead: swap_neck(yolo), or swap_neck(yolo).model for the bare model."
        )
    try:
        pickle.dumps(options)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            "Ultralytics pickles the neck's options into every checkpoint: "
            f"pass a class or function defined at the top level of a module ({error})"
        ) from error
    _swap_network(network, gated, options)
    if isinstance(model, Model):
        _refresh(model)


def remove(model: Any) -> None:
    from ultralytics.nn.tasks import DetectionModel

    networks: list[Any] = [module for module in model.modules() if isinstance(module, DetectionModel)]
    for network in networks:
        for layer in list(network.model):
            if isinstance(getattr(layer, "weave", None), GatedNeck):
                _rewire(network, layer.i, [], [], list(layer.f))
    for yolo in filter(is_yolo_object, model.modules()):
        _refresh(yolo)
