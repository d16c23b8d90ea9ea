"""segmentation-models-pytorch. The neck on the encoder's maps belongs to the decoder, so `freeze_encoder` spares it."""

from typing import Any

from torch import nn

from weave_fusion.hosts.attached import attach_to_coarsest
from weave_fusion.hosts.pretrained import RECORD, REFUSAL, as_json, named_class, with_neck

ARCHITECTURES = ("FPN", "UPerNet", "Unet", "UnetPlusPlus", "Linknet", "MAnet", "PAN", "Segformer")
FIRST_SHARED_MAP = 2  # Each of those decoders reads the encoder's maps from stride 4 on.


def swap(model: Any, gated: bool, **options: Any) -> None:
    if not any(base.__name__ in ARCHITECTURES for base in type(model).__mro__):
        raise TypeError(
            f"swap_neck takes a model whose decoder reads a whole pyramid ({', '.join(ARCHITECTURES)}), "
            f"got {type(model).__name__}."
        )
    attach_to_coarsest(model, gated, model.encoder.out_channels, FIRST_SHARED_MAP, before="decoder", **options)


def remember(model: Any, arguments: dict[str, Any]) -> None:
    config = model.config or {}
    # Its loader ignores unknown keys and unknown weights, but refuses an unknown encoder. A subclass may name none.
    encoder = {key: value for key, value in config.items() if key == "encoder_name"}
    record = {"neck": as_json(arguments), "encoder": encoder}
    model._hub_mixin_config = config | dict.fromkeys(encoder, REFUSAL) | {RECORD: record}


def remove(model: Any) -> None:
    for module in model.modules():
        if RECORD in (getattr(module, "_hub_mixin_config", None) or {}):
            module.config.update(module.config.pop(RECORD)["encoder"])


def load(path: str, config: dict[str, Any], model_class: Any, **options: Any) -> nn.Module:
    import segmentation_models_pytorch

    model_class = model_class or named_class(segmentation_models_pytorch, config["_model_class"])
    options = {"strict": True, **config[RECORD]["encoder"], **options}
    return with_neck(model_class, config[RECORD]["neck"]).from_pretrained(path, **options)
