"""Launches kernels from a plan that is made once for each size: Triton's own path takes longer than most kernels.

    @planned
    def double(plan, buffers, count):
        x, y = buffers
        plan.launch(kernel, (ceil_div(count, 128),), x, plan.empty(count), y, count, num_warps=4)

    double((x, y), x.numel())

A plan's first run goes through Triton, which compiles. Later runs make one allocation, and hand addresses straight to
the compiled kernels.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, wraps
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import JITFunction, driver

from weave_kernels.interface import GPU_ALIGNMENT, round_up

_SCRATCH = -1
_MOST_PLANS = 4096
_MOST_REGISTERS = 128


@dataclass(frozen=True, slots=True)
class Buffer:
    """Stands for a stretch of one of the call's tensors, or of its scratch memory."""

    source: int
    dtype: torch.dtype
    start: int = 0  # In bytes, as is `stop`.
    stop: int | None = None

    def part(self, first: int, count: int | None = None) -> "Buffer":
        start = self.start + first * self.dtype.itemsize
        return Buffer(
            self.source, self.dtype, start, self.stop if count is None else start + count * self.dtype.itemsize
        )


class Arena:
    """Hands out a buffer's memory in aligned pieces."""

    def __init__(self, memory: Buffer) -> None:
        self._source, self.used = memory.source, memory.start

    def empty(self, count: int, dtype: torch.dtype = torch.float32) -> Buffer:
        start = self.used
        self.used += round_up(count * dtype.itemsize, GPU_ALIGNMENT)
        return Buffer(self._source, dtype, start, start + count * dtype.itemsize)


class _Step(NamedTuple):
    function: Any
    grid: tuple[int, ...] | None  # None for a function of the host.
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Plan(Arena):
    """A list of launches, and their scratch memory. Arguments are buffers, constants, and tuples of those."""

    def __init__(self, device: int) -> None:
        super().__init__(Buffer(_SCRATCH, torch.uint8))
        # With 128 registers a thread, a quarter of a multiprocessor's threads can be resident. A T4 has half as many.
        self._options = {"num_stages": 1, "maxnreg": _MOST_REGISTERS if capability(device) > 75 else 255}
        self.steps: list[_Step] = []
        self._direct: _Direct | None = None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Every argument of the kernel goes by position; `options` are Triton's, such as `num_warps`."""
        self.steps.append(_Step(kernel, (*grid, 1, 1)[:3], arguments, self._options | options))

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """A step on the host, which gets each buffer as a flat tensor."""
        self.steps.append(_Step(function, None, arguments, {}))

    def run(self, tensors: Sequence[Tensor], addresses: list[int], device: int) -> None:
        scratch = tensors[0].new_empty(self.used, dtype=torch.uint8)
        with torch.cuda.device(device):
            if self._direct and not knobs.runtime.launch_enter_hook.calls:
                addresses.append(scratch.data_ptr())
                return self._direct.run((*tensors, scratch), addresses, driver.active.get_current_stream(device))
            compiled = [_run_step(step, (*tensors, scratch)) for step in self.steps]
        # The interpreter has its own `run`, as do tools that watch launches.
        if all(step.function.run.__module__ == JITFunction.__module__ for step in self.steps if step.grid):
            self._direct = _Direct(self.steps, compiled)


def _as_tensors(x: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(x, Buffer):
        whole = tensors[x.source].detach()
        return whole.as_strided((whole.numel(),), (1,)).view(torch.uint8)[x.start : x.stop].view(x.dtype)
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(_as_tensors(each, tensors) for each in x)
    return x


def _run_step(step: _Step, tensors: Sequence[Tensor]) -> Any:
    function = step.function[step.grid] if step.grid else step.function
    return function(*_as_tensors(step.arguments, tensors), **step.options)


class _Direct:
    """A plan's compiled kernels. A run fills a list with addresses, and gathers each tuple of arguments from it."""

    def __init__(self, steps: Sequence[_Step], compiled: Sequence[Any]) -> None:
        self._values: list[Any] = []
        self._buffers: list[tuple[int, int, int]] = []
        self._tuples: list[tuple[int, Callable[[list[Any]], Any]]] = []
        self._slots: dict[int, int] = {}
        self._steps: list[tuple[Any, ...]] = [
            (step, kernel.run, (kernel.function, kernel.packed_metadata, None, None, None), self._slot(step.arguments))
            if step.grid
            else (step, None, (), 0)
            for step, kernel in zip(steps, compiled, strict=True)
        ]

    def _slot(self, x: Any) -> int:
        if id(x) not in self._slots:
            members = [self._slot(each) for each in x] if isinstance(x, tuple) and _has_buffer(x) else []
            slot = self._slots[id(x)] = len(self._values)
            self._values.append(x)
            if isinstance(x, Buffer):
                self._buffers.append((slot, x.source, x.start))
            elif members:  # Of a single index, `itemgetter` makes no tuple.
                self._tuples.append((slot, itemgetter(*members) if members[1:] else lambda all: (all[members[0]],)))
        return self._slots[id(x)]

    def run(self, tensors: Sequence[Tensor], addresses: Sequence[int], stream: int) -> None:
        values = self._values.copy()
        for slot, source, start in self._buffers:
            values[slot] = addresses[source] + start
        for slot, gather in self._tuples:
            values[slot] = gather(values)
        for step, launch, described, slot in self._steps:
            if launch:
                launch(*step.grid, stream, *described, *values[slot])
            else:
                _run_step(step, tensors)


def _has_buffer(x: Any) -> bool:
    return isinstance(x, Buffer) or (isinstance(x, tuple) and any(map(_has_buffer, x)))


@cache
def capability(device: int) -> int:
    """Such as 75 for a T4. The interpreter stands for an A100."""
    with torch.cuda.device(device):
        return 80 if knobs.runtime.interpret else driver.active.get_current_target().arch


def planned(describe: Callable[..., None]) -> Callable[..., None]:
    """Turns `describe(plan, buffers, *facts)` into `run(tensors, *facts)`, with a buffer for each tensor.

    The tensors are dense and on one device. All that `describe` depends on, but for their dtypes, is in `facts`.
    """

    @lru_cache(_MOST_PLANS)
    def plan_for(dtypes: tuple[torch.dtype, ...], device: int, _alignment: Hashable, facts: Any) -> Plan:
        plan = Plan(device)
        describe(plan, [Buffer(*each) for each in enumerate(dtypes)], *facts)
        return plan

    @wraps(describe)
    def run(tensors: Sequence[Tensor], *facts: Hashable) -> None:
        addresses, device = [x.data_ptr() for x in tensors], tensors[0].get_device()
        alignment = tuple([address & 15 for address in addresses])  # Triton compiles for whether this is 0.
        plan_for(tuple([x.dtype for x in tensors]), device, alignment, facts).run(tensors, addresses, device)

    run.cache_clear = plan_for.cache_clear  # type: ignore[attr-defined]
    return run
