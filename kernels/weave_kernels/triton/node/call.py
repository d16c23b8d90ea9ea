"""What the plans of a node's forward and backward pass have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weave_kernels.interface import (
    GPU_CHUNK,
    Epsilons,
    Moments,
    NodeInputs,
    NodeSizes,
    NodeWeights,
    ceil_div,
    gpu_kept,
    gpu_scan_inputs,
)
from weave_kernels.triton.launch import Arena, Buffer, Plan
from weave_kernels.triton.node.projection import project
from weave_kernels.triton.node.shape import Shape
from weave_kernels.triton.scan import Scan, ScanSizes
from weave_kernels.triton.statistics import Statistics, count_processes
from weave_kernels.triton.sums import Sum, describe_sums
from weave_kernels.triton.tiles import precision_of

ROWS, WARPS = 32, 4


class Facts(NamedTuple):
    sizes: NodeSizes
    own: Sequence[int]
    neighbour: Sequence[int]
    pools: bool
    measures: bool
    keeps: bool
    epsilons: Epsilons
    storage: torch.dtype
    precision: str
    group: str
    processes: int


def facts_of(inputs: NodeInputs) -> Facts:
    own, storage, group = inputs.own, inputs.gpu.storage, inputs.gpu.group
    if storage is None:
        raise ValueError("the node's inputs were made for the CPU's kernels")
    return Facts(
        inputs.sizes, own.shape, inputs.neighbour.shape, inputs.pools, inputs.measures, inputs.kept > 0,
        inputs.epsilons, storage, precision_of(storage, own.get_device()), group, count_processes(group),
    )  # fmt: skip


class Call:
    """Takes the buffers of the weights, the running moments, both maps, the measured moments and what is kept."""

    def __init__(self, plan: Plan, buffers: Sequence[Buffer], facts: Facts) -> None:
        self.plan, self.facts, given = plan, facts, iter(buffers)
        sizes, (self.batch, _, height, width), S = facts.sizes, facts.own, facts.sizes.scanned
        self.weights = w = NodeWeights._make(next(given) for _ in NodeWeights._fields)  # type: ignore[misc]
        self.running = Moments._make(next(given) for _ in Moments._fields)  # type: ignore[misc]
        own, neighbour, measured, kept, *self.others = given
        self.maps, self.pixels = (own, neighbour), self.batch * height * width
        self.pixel_tiles, self.token_tiles = ceil_div(self.pixels, ROWS), ceil_div(2 * self.pixels, ROWS)
        self.counts, self.source = (self.pixels, height, width), facts.neighbour[2:]
        self.resize = "same" if not sizes.weighted else "pool" if facts.pools else "bilinear"
        counts = (sizes.channels, S, sizes.scans, sizes.states, sizes.rank, max(16, triton.next_power_of_2(sizes.rank)))
        self.shape = Shape(*map(tl.constexpr, (ROWS, facts.precision, *counts, *facts.epsilons)))

        arena, planes = Arena(kept) if facts.keeps else plan, gpu_kept(sizes, facts.own, facts.storage)
        only_kept = () if facts.keeps else ("y", "slope", "states")
        self.planes: dict[str, Any] = {
            name: None if name in only_kept else arena.empty(*plane) for name, plane in planes.items()
        }
        self.keeps_scan_inputs = "u" in planes
        if not self.keeps_scan_inputs:
            self.planes |= {k: plan.empty(*v) for k, v in gpu_scan_inputs(sizes, self.pixels, facts.storage).items()}

        spans = ((0, 2 * S), (3 * S, 2 * S), (2 * S, S), (5 * S, S))
        moments = [measured.part(*span) for span in spans] if facts.measures else self.running
        self.in_bn: Any = (w.in_bn_gain, w.in_bn_shift, *moments[:2])
        self.out_bn: Any = (w.out_bn_gain, w.out_bn_shift, *moments[2:])
        counted, epsilons = self.planes["counted"], facts.epsilons
        self.in_statistics = Statistics(plan, self.in_bn, counted, 2 * S, epsilons.in_bn, facts.group)
        self.out_statistics = Statistics(plan, self.out_bn, counted, S, epsilons.out_bn, facts.group)

        scan_sizes = ScanSizes(
            self.batch, height, 2 * width, sizes.scans, S, sizes.states, sizes.scans, softplus=True, u_groups=1,
            dy_groups=1, pitch=2 * sizes.states, logarithmic=True,
        )  # fmt: skip
        u, delta, B = self.get("u", "delta", "couplings")
        inputs: Any = (u, delta, w.A_log, B, B.part(sizes.states), w.skip, w.dt_bias)
        self.scan = Scan(plan, scan_sizes, inputs, GPU_CHUNK if facts.keeps else None)

    def get(self, *names: str) -> list[Any]:
        return [self.planes[name] for name in names]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        warps = 2 * WARPS if self.facts.precision == "ieee" else WARPS  # Without tensor cores, fewer would spill.
        self.plan.launch(kernel, grid, *arguments, self.shape, num_warps=warps)

    def project(self, sums: Sequence[Sum] = ()) -> None:
        programs, described = describe_sums(sums) if sums else (0, ())
        self.launch(
            project, (programs + self.token_tiles,), self.planes["entered"], self.weights, self.in_bn,
            *self.get("u", "low", "delta", "couplings"), described, programs, *self.counts,
        )  # fmt: skip
