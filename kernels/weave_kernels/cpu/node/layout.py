"""Where a node's intermediate matrices lie."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from weave_kernels.cpu.launch import ceil_div, round_up
from weave_kernels.cpu.matrices import NOWHERE, Matrix, lay_out
from weave_kernels.cpu.node.description import Kept
from weave_kernels.cpu.node.projection import Projected
from weave_kernels.cpu.scan import split_channels
from weave_kernels.cpu.simd import LANES
from weave_kernels.interface import NodeSizes, checkpoint_floats, plane_shapes

CACHED_FLOATS = 4 << 20  # What a last-level cache can be expected to hold.


class Layout(NamedTuple):
    """The middle stages take `images` at a time, so that their matrices stay in cache."""

    images: int
    scan_width: int
    scan_parts: int
    projected: Projected
    kept: Kept
    checkpoints: Matrix  # A row for each image.
    work: dict[str, Matrix]  # In the backward pass, also the gradients.


@lru_cache
def _divide(
    sizes: NodeSizes, batch: int, pixels: int, is_backward: bool, threads: int, cached: int
) -> tuple[int, int, int, dict[str, tuple[int, int]], dict[str, tuple[int, int]]]:
    """The first three fields of `Layout`, then the shapes of the matrices to work in, and of the planes."""
    scans, tokens, pitch = sizes.scans, 2 * pixels, round_up(sizes.scanned, LANES)
    per_token = round_up(scans * (sizes.rank + 2 * sizes.states), LANES)
    pitches = {"u": pitch, "per_token": per_token, "delta": scans * pitch}
    if is_backward:
        pitches |= {"conv": pitch, "dy": pitch, "du": scans * pitch, "dBC": 2 * scans * sizes.states}
    images = min(batch, max(ceil_div(threads, scans), cached // (tokens * sum(pitches.values()))))
    scan_width, scan_parts = split_channels(images * scans, pitch)

    shapes = {name: (images * tokens, columns) for name, columns in pitches.items()}
    planes = plane_shapes(sizes, batch * pixels, LANES)
    if is_backward:
        shapes |= {
            "dBC": (images * tokens, scan_parts * pitches["dBC"]),
            "dnormed": (batch * tokens, round_up(sizes.channels, LANES)),
            "dentered": planes["entered"],
            "dresized": (batch * pixels, sizes.channels),
        }
    return images, scan_width, scan_parts, shapes, planes


def plan(sizes: NodeSizes, batch: int, pixels: int, kept: Tensor, is_backward: bool) -> Layout:
    """`pixels` is those of one image."""
    threads = torch.get_num_threads()
    images, scan_width, scan_parts, shapes, planes = _divide(sizes, batch, pixels, is_backward, threads, CACHED_FLOATS)
    if kept.numel():
        checkpoints = (batch, checkpoint_floats(2 * pixels, sizes.scans, sizes.scanned, sizes.states))
        work = lay_out(shapes) | lay_out(planes | {"checkpoints": checkpoints}, kept)
    else:
        work = lay_out(shapes | {"entered": planes["entered"], "passed": planes["passed"]})
    projected = Projected(work["u"], work["per_token"], work["delta"], work.get("conv", work["u"]))
    saved = Kept(*[work.get(name, NOWHERE) for name in Kept._fields])
    return Layout(images, scan_width, scan_parts, projected, saved, work.get("checkpoints", NOWHERE), work)
