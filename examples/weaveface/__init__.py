"""WeaveFace: a face detector of 0.34 M parameters, built on `weave_fusion`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from weaveface.errors import InputError
from weaveface.settings import Config, Recipe

if TYPE_CHECKING:
    from weaveface.detector import Detector
    from weaveface.evaluation import evaluate
    from weaveface.faces import Faces
    from weaveface.model.network import Predictions, WeaveFace
    from weaveface.weights import load, save

__all__ = [
    "Config", "Detector", "Faces", "InputError", "Predictions", "Recipe", "WeaveFace", "evaluate", "load", "save"
]  # fmt: skip

# Imported on first use, so that `weaveface --help` and `weaveface evaluate` do not wait for torch.
_HOMES = {
    "Detector": "detector",
    "Faces": "faces",
    "Predictions": "model.network",
    "WeaveFace": "model.network",
    "evaluate": "evaluation",
    "load": "weights",
    "save": "weights",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("weave-fusion")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
