"""Runs a node's forward pass. In inference its launches are worked out once for each size, and then only repeated."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from weave_kernels.cpu import guards
from weave_kernels.cpu.launch import Faults, Kernel, recording
from weave_kernels.cpu.memory import FLOAT, floats, prefer_huge_pages, workspace
from weave_kernels.cpu.simd import FLOATS_PER_LINE
from weave_kernels.interface import round_up

_MOST_PLANS = 1024
_FAULTS, _SCRATCH, _FIRST_GIVEN = 1, 2, 3  # In a run's list of addresses, which starts with 0 for the other words.

Forward = Callable[[Any, Tensor, Tensor, Tensor], None]


class _Plan:
    """Launches, as words to which a run adds addresses. A tensor that is not one of `given` is scratch memory."""

    def __init__(self, launches: Sequence[tuple[Kernel, int, Any]], given: Sequence[Tensor]) -> None:
        sources, extents = {id(x): index for index, x in enumerate(given, _FIRST_GIVEN)}, dict[int, int]()

        def source_of(x: Tensor, span: tuple[int, int] | None) -> int:
            if id(x) not in sources:
                extents[id(x)] = max(extents.get(id(x), 0), round_up(span[1] if span else x.numel(), FLOATS_PER_LINE))
            return sources.get(id(x), _SCRATCH)

        def words(faults: int, locate: Callable[..., int]) -> list[np.ndarray]:
            return [np.frombuffer(each.pack(items, faults, x, locate), np.int64) for each, items, x in launches]

        blank = words(0, lambda *_: 0)
        self._sources = np.concatenate(words(_FAULTS, source_of)) - np.concatenate(blank)
        *starts, self._scratch = accumulate(extents.values(), initial=0)
        places = dict(zip(extents, starts, strict=True))
        self._words = np.concatenate(words(0, lambda x, _: FLOAT * places.get(id(x), 0)))
        offsets = accumulate((x.nbytes for x in blank), initial=0)
        self._steps = [(each, offset) for (each, _, _), offset in zip(launches, offsets, strict=False)]

    def run(self, given: Sequence[Tensor]) -> None:
        faults, scratch = Faults(), workspace(self._scratch)
        addresses = np.array([0, ctypes.addressof(faults), scratch.data_ptr(), *map(Tensor.data_ptr, given)])
        words = (self._words + addresses[self._sources]).tobytes()
        for each, offset in self._steps:
            each.run(words[offset:], faults)


def planned(forward: Forward) -> Forward:
    """`forward` gets float32 tensors. Where nothing is kept, it may do nothing but make buffers and launch kernels."""
    plans: dict[Hashable, _Plan] = {}

    def call(inputs: Any, given: Sequence[Tensor], moments: Tensor, kept: Tensor) -> None:
        (out, own, neighbour, *tables), count = given, len(inputs.weights)
        weights, running = inputs.weights._make(tables[:count]), inputs.running._make(tables[count:])
        forward(inputs._replace(own=own, neighbour=neighbour, weights=weights, running=running), out, moments, kept)

    def plan_for(inputs: Any, given: Sequence[Tensor], moments: Tensor, kept: Tensor) -> _Plan:
        key = (inputs.own.shape, inputs.neighbour.shape, inputs.sizes, inputs[4:], torch.get_num_threads())
        if (plan := plans.get(key)) is None:
            given = [x.detach() for x in given]  # One tensor that is given twice becomes two.
            with recording() as launches:
                call(inputs, given, moments, kept)
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plan = plans[key] = _Plan(launches, given)
        return plan

    @wraps(forward)
    def run(inputs: Any, out: Tensor, moments: Tensor, kept: Tensor) -> None:
        result = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
        prefer_huge_pages(result)
        given = floats((result, inputs.own, inputs.neighbour, *inputs.weights, *inputs.running))
        if inputs.kept or guards.ENABLED:
            call(inputs, given, moments, kept)
        else:
            plan_for(inputs, given, moments, kept).run(given)
        if result is not out:
            out.copy_(result)

    return run
