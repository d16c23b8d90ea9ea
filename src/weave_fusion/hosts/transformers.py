"""Hugging Face's detectors, and UperNet."""

from copy import deepcopy
from typing import Any

from torch import nn

from weave_fusion.hosts.attached import attach_to_coarsest
from weave_fusion.hosts.pretrained import RECORD, REFUSAL, as_json, named_class, with_neck

# The release that this was checked against. One that ignores `fusion_config` would load a model without its neck.
OLDEST_RELEASE = "5.27"
# By a module's class: which side of it the pyramid is on, and its attribute that lists the widths.
PYRAMIDS = {
    "RTDetrHybridEncoder": ("after", "out_channels"),
    "RTDetrV2HybridEncoder": ("after", "out_channels"),
    "DFineHybridEncoder": ("after", "out_channels"),
    "DeformableDetrConvEncoder": ("after", "intermediate_channel_sizes"),
    "UperNetHead": ("before", "in_channels"),
}


def swap(model: nn.Module, gated: bool, **options: Any) -> None:
    for name, module in model.named_modules():
        for base in type(module).__mro__:
            if base.__name__ in PYRAMIDS:
                side, widths = PYRAMIDS[base.__name__]
                return attach_to_coarsest(model, gated, getattr(module, widths), **{side: name}, **options)
    raise TypeError(
        f"swap_neck finds no feature pyramid in this {type(model).__name__}. It takes RT-DETR, RT-DETRv2, D-FINE, "
        "Deformable DETR and UperNet. DETR, YOLOS and their like read a single map, which leaves WMF nothing to fuse. "
        "If a module of this model does return several, name it in weave_fusion.attach_neck."
    )


def _own_config(model: Any) -> Any:
    """Models that were built from one config share it, so this one gets a copy."""
    shared, own = model.config, deepcopy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
    return own


def remember(model: Any, arguments: dict[str, Any]) -> None:
    import transformers
    from packaging.version import Version

    if Version(found := transformers.__version__) < Version(OLDEST_RELEASE):
        raise RuntimeError(f"A WMF neck needs transformers {OLDEST_RELEASE} or later, found {found}: upgrade it.")
    record, config = as_json(arguments), _own_config(model)
    setattr(config, RECORD, record)
    # Only `from_pretrained` reads this, and it refuses a name that it does not know.
    config.fusion_config = {**(getattr(config, "fusion_config", None) or {}), REFUSAL: True}
    _keep_weight_names(model)


def _keep_weight_names(model: Any) -> None:
    """`save_pretrained` would write older releases' names, whose weights `Trainer` drops when it loads a checkpoint."""
    model._weight_conversions = []


def _other_fusions(fusion_config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fusion_config.items() if name != REFUSAL}


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(vars(module).get("config"), RECORD):
            vars(module).pop("_weight_conversions", None)
            config = _own_config(module)
            delattr(config, RECORD)
            config.fusion_config = _other_fusions(config.fusion_config)
            if not config.fusion_config:
                del config.fusion_config


def load(
    path: str, config: dict[str, Any], model_class: Any, output_loading_info: bool = False, **options: Any
) -> nn.Module | tuple[nn.Module, dict[str, Any]]:
    import transformers

    builder = with_neck(model_class or named_class(transformers, config["architectures"][0]), config[RECORD])
    options.setdefault("fusion_config", _other_fusions(config["fusion_config"]))
    model, report = builder.from_pretrained(path, output_loading_info=True, **options)
    unfit = [*report["missing_keys"], *report["unexpected_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if lost := sorted(key for key in unfit if "weave" in key.split(".")):
        raise ValueError(f"The weights in {path} do not fit the neck in its config: {len(lost)}, such as {lost[0]}.")
    _keep_weight_names(model)
    return (model, report) if output_loading_info else model
