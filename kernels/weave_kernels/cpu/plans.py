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
from weave_kernels.cpu.maps import readable, writing
from weave_kernels.cpu.memory import FLOAT, floats, workspace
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


def prepared(inputs: Any) -> Any:
    """A node's inputs as both passes take them: float32 tables, readable maps, and the `dtype` of its products."""
    weights, running = inputs.weights, inputs.running
    return inputs._replace(
        own=readable(inputs.own),
        neighbour=readable(inputs.neighbour),
        weights=weights._make(floats(weights)),
        running=running._make(floats(running)),
        dtype=inputs.dtype if weights[-1].dtype is torch.float32 else torch.float32,  # Only autocast rounds them.
    )


def planned(forward: Forward) -> Forward:
    """`forward` gets `prepared` inputs. Where nothing is kept, it may only make buffers and launch kernels."""
    plans: dict[Hashable, _Plan] = {}

    def record(inputs: Any, given: Sequence[Tensor], moments: Tensor, kept: Tensor) -> _Plan:
        given = [x.detach() for x in given]  # One tensor that is given twice becomes two.
        (out, own, neighbour, *tables), count = given, len(inputs.weights)
        weights, running = inputs.weights._make(tables[:count]), inputs.running._make(tables[count:])
        inputs = inputs._replace(own=own, neighbour=neighbour, weights=weights, running=running)
        with recording() as launches:
            forward(inputs, out, moments, kept)
        return _Plan(launches, given)

    def replay(inputs: Any, out: Tensor, moments: Tensor, kept: Tensor) -> None:
        own, neighbour = inputs[:2]
        given, maps = [out, own, neighbour, *inputs.weights, *inputs.running], (own.shape, neighbour.shape)
        key = (maps, out.dtype, own.dtype, neighbour.dtype, inputs.sizes, inputs[4:], torch.get_num_threads())
        if (plan := plans.get(key)) is None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plan = plans[key] = record(inputs, given, moments, kept)
        plan.run(given)

    @wraps(forward)
    def run(inputs: Any, out: Tensor, moments: Tensor, kept: Tensor) -> None:
        with writing(out) as result:
            (forward if inputs.kept or guards.ENABLED else replay)(prepared(inputs), result, moments, kept)

    return run
