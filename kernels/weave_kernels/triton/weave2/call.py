"""What the plans of a WMF2 node's forward and backward pass have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from weave_kernels.interface import (
    WEAVE2_GPU_CHUNK,
    Weave2Inputs,
    Weave2Sizes,
    Weave2Weights,
    ceil_div,
    weave2_chunks,
    weave2_gpu_kept,
)
from weave_kernels.triton.launch import Arena, Buffer, Plan
from weave_kernels.triton.statistics import Statistics, count_processes
from weave_kernels.triton.tiles import BLOCK, precision_of
from weave_kernels.triton.weave2.description import Shape
from weave_kernels.triton.weave2.scan import CARRIED, carry

ROWS, TAP_ROWS = 32, 16  # Pixels in a tile. The taps' gradients are nine sums for each.
WARPS = 4


class Facts(NamedTuple):
    sizes: Weave2Sizes
    own: Sequence[int]
    neighbour: Sequence[int]
    pools: bool
    measures: bool
    keeps: bool
    norm_epsilon: float
    bn_epsilon: float
    storage: torch.dtype
    precision: str
    scan_precision: str
    group: str
    processes: int


def facts_of(inputs: Weave2Inputs) -> Facts:
    own, storage, group = inputs.own, inputs.gpu.storage, inputs.gpu.group
    if storage is None:
        raise ValueError("the node's inputs were made for the CPU's kernels")
    precision = precision_of(storage, own.get_device())
    # The scan multiplies three activations, which can overflow float16.
    of_scan = precision_of(torch.float32, own.get_device()) if storage is torch.float16 else precision
    return Facts(
        inputs.sizes, own.shape, inputs.neighbour.shape, inputs.pools, inputs.measures, inputs.kept > 0,
        inputs.norm_epsilon, inputs.bn_epsilon, storage, precision, of_scan, group, count_processes(group),
    )  # fmt: skip


class Call:
    """Takes the buffers of the weights, the running moments, both maps, the measured moments and what is kept."""

    def __init__(self, plan: Plan, buffers: Sequence[Buffer], facts: Facts) -> None:
        self.plan, self.facts, given = plan, facts, iter(buffers)
        sizes, (self.batch, C, height, width) = facts.sizes, facts.own
        self.weights = w = Weave2Weights._make(next(given) for _ in Weave2Weights._fields)  # type: ignore[misc]
        self.running = (next(given), next(given))
        self.own, self.neighbour, measured, kept, *self.others = given
        self.size, self.source, self.pixels = (height, width), facts.neighbour[2:], self.batch * height * width
        self.per_image, self.blocks = weave2_chunks(height, width), ceil_div(C, BLOCK.value)
        self.chunks, self.tiles = self.batch * self.per_image, ceil_div(self.pixels, ROWS)
        self.resize = "same" if not sizes.weighted else "pool" if facts.pools else "bilinear"

        self.of_tokens, self.of_cells = self._shape(WEAVE2_GPU_CHUNK), self._shape(WEAVE2_GPU_CHUNK // 2)
        self.of_corners = self._shape(2 * WEAVE2_GPU_CHUNK)
        self.for_scan = self._shape(WEAVE2_GPU_CHUNK, precision=facts.scan_precision)
        self.of_pixels, self.for_taps = (self._shape(x, scanned=C, epsilon=facts.bn_epsilon) for x in (ROWS, TAP_ROWS))

        arena, unused = (Arena(kept), set()) if facts.keeps else (plan, {"resized", "winners", "mixed"})
        unused |= {"same": {"resized", "winners"}, "bilinear": {"winners"}, "pool": set()}[self.resize]
        self.planes: dict[str, Any] = {
            name: None if name in unused else arena.empty(*plane)
            for name, plane in weave2_gpu_kept(sizes, facts.own, facts.storage).items()
        }
        moments = (measured.part(0, C), measured.part(C, C)) if facts.measures else self.running
        bn: Any = (w.bn_gain, w.bn_shift, *moments)
        self.bn = bn
        self.statistics = Statistics(plan, bn, self.planes["counted"], C, facts.bn_epsilon, facts.group)

    def _shape(self, rows: int, **changes: Any) -> Shape:
        sizes, facts = self.facts.sizes, self.facts
        shape = Shape(
            rows, facts.precision, sizes.channels, sizes.scanned, sizes.heads, sizes.head_width, sizes.states,
            sizes.projected - sizes.heads, facts.norm_epsilon,
        )  # fmt: skip
        return Shape(*map(tl.constexpr, shape._replace(**changes)))

    def get(self, *names: str) -> list[Any]:
        return [self.planes[name] for name in names]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        self.plan.launch(kernel, grid, *arguments, num_warps=WARPS)

    def carry(self, states: Buffer) -> None:
        if self.per_image > 2:
            sizes = self.facts.sizes
            programs = 2 * self.batch * sizes.scanned * sizes.states // CARRIED.value
            self.launch(carry, (programs,), self.planes["steps"], states, self.per_image, self.for_scan)
