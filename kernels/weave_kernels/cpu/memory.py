"""The buffers that kernels work in, and places in them."""

import ctypes
import gc
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

MOST_RETAINED = 128 << 20
MOST_RECYCLED = 512 << 20
FLOAT = 4  # bytes
_LARGE = 4 << 20
_retained = threading.local()
_spare: deque[Tensor] = deque()  # It has no lock, since a finaliser may run inside any other code.
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only.
_libc = ctypes.CDLL(None) if _HUGE_PAGES else None


class Address:
    """What the host passes for a `Pointer`. As inside a kernel, offsets count floats.

    It lies in the buffer that takes up `span` of `owner`, and keeps that alive.
    """

    __slots__ = ("offset", "owner", "span")

    def __init__(self, owner: Tensor, offset: int = 0, span: tuple[int, int] | None = None) -> None:
        self.owner, self.offset, self.span = owner, offset, span

    def __add__(self, floats: int) -> "Address":
        return Address(self.owner, self.offset + floats, self.span)


def prefer_huge_pages(*tensors: Tensor) -> None:
    """As NumPy does. Faulting in a new large tensor 4 KB at a time takes as long as a kernel takes to fill it."""
    for x in tensors:
        if _libc and x.nbytes >= _LARGE:
            skipped = -x.data_ptr() % mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(x.data_ptr() + skipped), ctypes.c_size_t(x.nbytes - skipped), _HUGE_PAGES)


def empty(*shape: int) -> Tensor:
    """Float32 on the CPU, whatever the process's default dtype and device."""
    x = torch.empty(shape, dtype=torch.float32, device="cpu")
    prefer_huge_pages(x)
    return x


def workspace(count: int) -> Tensor:
    """At least `count` floats, until this thread asks again.

    A block up to `MOST_RETAINED` bytes is kept, since the allocator would give it back to the system after every call.
    """
    if FLOAT * count > MOST_RETAINED:
        return empty(count)
    if not hasattr(_retained, "block") or _retained.block.numel() < count:
        _retained.block = empty(count)
    return _retained.block


def recycled(count: int) -> Tensor:
    """As `empty`, for what every training step needs anew: fresh pages cost more than the writes that fill them.

    Once nothing refers to the tensor's memory, it may be handed out again. Up to `MOST_RECYCLED` bytes wait for that.
    """
    if not _LARGE // 4 <= FLOAT * count <= MOST_RECYCLED:
        return empty(count)
    block = _take_spare(count)
    lent = block.numpy()[:count]
    weakref.finalize(lent, _give_back, block)
    return torch.from_numpy(lent)


def _take_spare(count: int) -> Tensor:
    with suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(_spare)):
            if count <= (block := _spare.pop()).numel() <= 1.5 * count:
                return block
            _spare.appendleft(block)
    return empty(count)


def _give_back(block: Tensor) -> None:
    _spare.append(block)
    with suppress(IndexError):
        while sum(each.nbytes for each in _spare.copy()) > MOST_RECYCLED:
            _spare.popleft()


def release_memory() -> None:
    """Frees what the CPU kernels hold between calls: up to 512 MB from training steps, and this thread's workspace."""
    vars(_retained).clear()
    gc.collect()  # Compiling a kernel leaves cycles that refer to its first call's buffers.
    _spare.clear()


def floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x if x.dtype is torch.float32 else x.float() for x in tensors]


def blank_terms(weights: Sequence[Tensor], rows: int) -> tuple[Tensor, list[Address]]:
    """A row of zeros for each worker's terms of the weights' joined gradient, and each weight's place in the first."""
    *starts, total = accumulate((x.numel() for x in weights), initial=0)
    terms = empty(rows, total).zero_()
    return terms, [Address(terms, start) for start in starts]
