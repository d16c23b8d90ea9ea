"""Weight files: safetensors whose metadata holds a format version and the architecture."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from weaveface.authors import from_authors_state
from weaveface.errors import InputError
from weaveface.model.network import WeaveFace
from weaveface.settings import Config
from weaveface.storage import FileFormat

FORMAT = FileFormat("weaveface", "format_version", 1)
INCLUDED = {"paper": "widerface.safetensors", "slim": "slim.safetensors"}  # The first is the default.
LATER_FIELDS = ("head", "landmarks")  # Left out at their defaults, so that the first release opens what it can run.
TORCH_SUFFIXES = (".pth", ".pt")


def write_file(path: Path, network: WeaveFace, tensors: Mapping[str, Tensor], entries: Mapping[str, Any]) -> None:
    """Writes the network with more `tensors`, whose names have a slash, and more metadata `entries`."""
    if path.suffix.lower() in TORCH_SUFFIXES:
        raise InputError(f"{path}: weights are saved as safetensors, so the name should end in .safetensors")
    config = {
        name: value
        for name, value in asdict(network.config).items()
        if name not in LATER_FIELDS or value != getattr(Config, name)
    }
    FORMAT.write(path, {**network.state_dict(), **tensors}, {"config": config, **entries})


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    """Turns what a damaged or foreign file causes into an error that names the file."""
    path.open("rb").close()
    try:
        yield
    except pickle.UnpicklingError:
        raise InputError(f"{path} is damaged, or holds objects besides tensors, which are not safe to load") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (SafetensorError, LookupError, TypeError, ValueError, AttributeError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} is not {expected} ({type(error).__name__}: {str(error)[:300]})") from None


def read_file(path: Path) -> tuple[WeaveFace, dict[str, Tensor], dict[str, Any]]:
    """The inverse of `write_file`."""
    with reading(path, "a WeaveFace weights file"):
        tensors, header = FORMAT.read(path)
        network = WeaveFace(Config(**header["config"]))
        network.load_state_dict({name: tensors.pop(name) for name in list(tensors) if "/" not in name})
    return network, tensors, header


def save(network: WeaveFace, path: str | os.PathLike[str]) -> None:
    """Writes the weights and the architecture to a safetensors file, atomically."""
    write_file(Path(path), network, {}, {})


def is_finite(network: WeaveFace) -> bool:
    return bool(torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()]).isfinite().all())


def locate(weights: str | os.PathLike[str] | None) -> Path:
    """The file of the included weights that a string names, by default the first; anything else is a path."""
    weights = next(iter(INCLUDED)) if weights is None else weights
    if isinstance(weights, str) and weights in INCLUDED:
        return Path(__file__).with_name(INCLUDED[weights])
    if not (path := Path(weights)).exists() and path.name == path.stem == str(path):
        raise InputError(f"{path} is neither a file nor the name of included weights ({', '.join(INCLUDED)})")
    return path


def load(path: str | os.PathLike[str] | None = None) -> WeaveFace:
    """The network, on the CPU in eval mode, by default with the best included weights.

    `path` is a name in `INCLUDED`, our weights or checkpoint file, or a `.pth` of the authors'.
    """
    path = locate(path)
    if path.suffix.lower() in TORCH_SUFFIXES:
        with reading(path, "a checkpoint of the authors' WeaveFace with EResNet"):
            state = torch.load(path, map_location="cpu", weights_only=True)
            network = from_authors_state(state.get("state_dict", state))
    else:
        network = read_file(path)[0]
    if not is_finite(network):
        raise InputError(f"{path} holds weights that are NaN or infinite")
    return network.eval()
