"""The stream of training batches. Each sample follows from the seed and its place in the stream alone."""

from collections.abc import Generator, Iterable, Sequence
from functools import lru_cache
from math import isqrt
from typing import NamedTuple

import numpy as np
import psutil
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from weaveface.errors import InputError
from weaveface.images import read_image
from weaveface.settings import RECIPES, Recipe
from weaveface.training.augment import Crop, crop_points, draw_colours, draw_crop, render
from weaveface.training.dataset import Example, decoded
from weaveface.training.distort import distort, draw_distortion, draw_lighting
from weaveface.training.mosaic import FacePicker

MAX_CACHE_SHARE = 0.8


class Batch(NamedTuple):
    """The network's input, the `[faces, 14]` box and landmarks (or NaN) of all its faces, and each face's image."""

    images: Tensor
    faces: Tensor
    owners: Tensor


class _Plan(NamedTuple):
    """The tiles come by their sample's grid, smallest first, and then by sample."""

    grids: list[int]
    pixels: Tensor
    windows: Tensor
    colours: Tensor
    distortions: Tensor
    faces: Tensor
    owners: Tensor


_ON_THE_DEVICE = ("pixels", "windows", "colours", "faces", "owners")  # `distort` chooses its tiles on the host.


def _packed(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGBA")).view(np.int32).ravel()


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 0]).permutation(length)


def _starts(examples: Sequence[Example]) -> np.ndarray:
    return np.cumsum([0, *(example.width * example.height for example in examples)])


def decode_all(examples: Sequence[Example], device: torch.device, local_processes: int = 1) -> Tensor:
    """Every image end to end on `device`, at four bytes a pixel: the cache that `batches` can crop from."""
    starts = _starts(examples)
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available / local_processes
    if (needed := 4 * int(starts[-1])) > MAX_CACHE_SHARE * free:
        raise InputError(f"the cache needs {needed / 1e9:.1f} GB of the {free / 1e9:.1f} GB free on {device}")
    pixels = torch.empty(int(starts[-1]), dtype=torch.int32, device=device)
    images = decoded(examples, lambda image: torch.tensor(_packed(image)))
    for index, (_, image) in enumerate(images):
        pixels[starts[index] : starts[index + 1]] = image
    return pixels


class _Planner(Dataset):
    """The host's share of a batch: the random draws, the labels and, without a cache, the decoded crops."""

    def __init__(self, examples: Sequence[Example], recipe: Recipe, cached: bool) -> None:
        self.examples, self.recipe = examples, recipe
        self.cache_starts = _starts(examples) if cached else None
        self.grids, self.varied = RECIPES[recipe.name].grids, RECIPES[recipe.name].varied
        self.picker = FacePicker(examples, self.varied) if self.grids else None

    def __getitem__(self, places: range) -> _Plan | InputError:
        try:
            return self._plan(places)
        except InputError as error:  # Raised in a worker, it would arrive wrapped in a traceback.
            return error

    def _tiles(self, place: int, rng: np.random.Generator) -> list[tuple[int, Crop]]:
        """The examples and their crops that make up a sample, row by row of a square grid."""
        if self.picker:
            grid = self.grids[place % len(self.grids)]
            return [self.picker.draw(grid, self.recipe.size // grid, rng) for _ in range(grid * grid)]
        epoch, turn = divmod(place, len(self.examples))
        index = _epoch_order(self.recipe.seed, epoch, len(self.examples))[turn]
        _, width, height, points = self.examples[index]
        return [(index, draw_crop(points, width, height, self.recipe.crop_scales, rng))]

    def _plan(self, places: range) -> _Plan:
        pixels, windows, colours, faces, owners, grids = [np.zeros(0, np.int32)], [], [], [], [], []
        distortions = []
        for owner, place in enumerate(places):
            rng = np.random.default_rng([self.recipe.seed, place, 1])
            tiles = self._tiles(place, rng)
            grids.append(grid := isqrt(len(tiles)))
            side = self.recipe.size // grid
            for turn, (index, crop) in enumerate(tiles):
                path, width, _, points = self.examples[index]
                if self.cache_starts is None:
                    start, row_step = sum(map(len, pixels)), crop.width
                    region = (crop.left, crop.top, crop.left + crop.width, crop.top + crop.height)
                    pixels.append(_packed(read_image(path).crop(region)))
                else:
                    start, row_step = self.cache_starts[index] + crop.top * width + crop.left, width
                windows.append((start, row_step, crop.width, crop.height, crop.mirrored))
                colours.append(draw_lighting(rng) if self.varied else draw_colours(rng))
                points = crop_points(points, crop, side)
                if self.varied:
                    distortion, points = draw_distortion(points, side, rng)
                    distortions.append(distortion)
                corner = side * np.array([turn % grid, turn // grid], np.float32)
                faces.append((points + corner).reshape(-1, 14))
                owners.append(np.full(len(faces[-1]), owner))
        order = np.repeat(grids, np.square(grids)).argsort(kind="stable")
        arrays = (
            np.concatenate(pixels),
            np.array(windows, np.int64)[order],
            np.stack(colours)[order],
            np.array(distortions, np.float32).reshape(len(order), -1)[order],
            np.concatenate(faces),
            np.concatenate(owners),
        )
        return _Plan(grids, *map(torch.from_numpy, arrays))


def _render_grids(plan: _Plan, size: int) -> Tensor:
    """Renders all samples with the same grid together. It takes only slices, for which a GPU need not be waited for."""
    samples, end = plan.colours.new_empty(len(plan.grids), size, size, 3), 0
    for grid in sorted(set(plan.grids)):
        places, side = [place for place, each in enumerate(plan.grids) if each == grid], size // grid
        own = slice(end, end := end + len(places) * grid**2)
        tiles = render(plan.pixels, plan.windows[own], plan.colours[own], side)
        if plan.distortions.numel():
            distort(tiles, plan.distortions[own])
        for place, sample in zip(places, rearrange(tiles, "(b y x) c h w -> b y h x w c", y=grid, x=grid), strict=True):
            torch.stack(sample.unbind(-1), -1, out=samples[place].view(grid, side, grid, side, 3))
    return samples.permute(0, 3, 1, 2)


def share_of_step(step: int, batch_size: int, rank: int, processes: int) -> range:
    """One process's places in the stream. They are consecutive, so that its BatchNorms see every grid."""
    share = batch_size // processes
    return range(step * batch_size + rank * share, step * batch_size + (rank + 1) * share)


def batches(
    examples: Sequence[Example],
    recipe: Recipe,
    places: Iterable[range],
    device: torch.device,
    cache: Tensor | None = None,
    workers: int = 0,
) -> Generator[Batch, None, None]:
    """An augmented batch on `device` for each range of `places` in the endless stream of shuffled epochs."""
    planner = _Planner(examples, recipe, cached=cache is not None)
    for plan in DataLoader(
        planner, batch_size=None, sampler=places, num_workers=workers, pin_memory=device.type == "cuda"
    ):
        if isinstance(plan, InputError):
            raise plan
        moved = {name: getattr(plan, name).to(device, non_blocking=device.type == "cuda") for name in _ON_THE_DEVICE}
        plan = plan._replace(**moved)
        images = _render_grids(plan if cache is None else plan._replace(pixels=cache), recipe.size)
        yield Batch(images, plan.faces, plan.owners)
