"""Bringing a neck back from `save_pretrained`. The host's config holds the arguments of `attach_neck`."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from weave_fusion.hosts.attached import attach_neck
from weave_fusion.hosts.common import host_file

RECORD = "_weave_fusion"
# Each host's config gets this as a value that its own loader fails on and prints. It would drop the neck otherwise.
REFUSAL = "this model has a WMF neck, so load it with weave_fusion.from_pretrained"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(arguments))
    except TypeError as error:
        raise TypeError(
            f"The neck's options are saved in the model's config.json ({error}). "
            "For a fusion of your own, add it to weave_fusion.FUSIONS and pass its name."
        ) from error


def with_neck(model_class: Any, arguments: dict[str, Any]) -> Any:
    """A stand-in for the class, whose `from_pretrained` finds the neck in place when it comes to load the weights."""

    class Builder(model_class):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return attach_neck(model_class(*args, **kwargs), **arguments)

    return Builder


def from_pretrained(path: str | Path, model_class: type[nn.Module] | None = None, **options: Any) -> Any:
    """Loads a transformers or segmentation-models-pytorch model that was saved with a neck, by `save_pretrained`.

    Args:
        path: A folder, such as a checkpoint of transformers' `Trainer`, or a repository on the Hugging Face Hub.
        model_class: Needed only if the model's class is a subclass of your own.
        **options: Passed to the host's `from_pretrained`: `dtype`, `revision`, ...
    """
    from huggingface_hub import hf_hub_download

    if Path(path).is_dir():
        file = Path(path, options.get("subfolder", ""), "config.json")
    elif isinstance(path, Path) or Path(path).is_absolute():
        raise FileNotFoundError(f"{path} is not a folder: pass the one that save_pretrained wrote.")
    else:
        file = Path(hf_hub_download(path, "config.json", **{k: options[k] for k in _HUB_OPTIONS if k in options}))
    config = json.loads(file.read_text(encoding="utf-8"))
    if RECORD not in config:
        raise ValueError(f"{path} has no WMF neck: load it with its own package's from_pretrained, then swap_neck it.")
    host = "segmentation_models_pytorch" if "_model_class" in config else "transformers"
    return host_file(host).load(str(path), config, model_class, **options)


def named_class(package: Any, name: str) -> Any:
    model_class = getattr(package, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise TypeError(f"This model was saved from {name}, which {package.__name__} does not have: pass model_class.")
    return model_class
