"""The tensors that kernels work in."""

import ctypes
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate

import torch

MOST_RETAINED = 128 << 20
MOST_RECYCLED = 512 << 20
_LARGE = 4 << 20
_retained = threading.local()
_spare: deque[torch.Tensor] = deque()  # It has no lock, since a finaliser may run inside any other code.
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only.
_libc = ctypes.CDLL(None) if _HUGE_PAGES else None


def prefer_huge_pages(*tensors: torch.Tensor) -> None:
    """As NumPy does. Faulting in a new large tensor 4 KB at a time takes as long as a kernel takes to fill it."""
    for x in tensors:
        if _libc and x.nbytes >= _LARGE:
            skipped = -x.data_ptr() % mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(x.data_ptr() + skipped), ctypes.c_size_t(x.nbytes - skipped), _HUGE_PAGES)


def empty(*shape: int) -> torch.Tensor:
    """Float32 on the CPU, whatever the process's default dtype and device."""
    x = torch.empty(shape, dtype=torch.float32, device="cpu")
    prefer_huge_pages(x)
    return x


def workspace(count: int) -> torch.Tensor:
    """At least `count` floats, until this thread asks again.

    A block up to `MOST_RETAINED` bytes is kept, since the allocator would give it back to the system after every call.
    """
    if 4 * count > MOST_RETAINED:
        return empty(count)
    if not hasattr(_retained, "block") or len(_retained.block) < count:
        _retained.block = empty(count)
    return _retained.block


def recycled(count: int) -> torch.Tensor:
    """As `empty`, for what every training step needs anew: fresh pages cost more than the writes that fill them.

    Once nothing refers to the tensor's memory, it may be handed out again. Up to `MOST_RECYCLED` bytes wait for that.
    """
    if not _LARGE // 4 <= 4 * count <= MOST_RECYCLED:
        return empty(count)
    block = _take_spare(count)
    lent = block.numpy()[:count]
    weakref.finalize(lent, _give_back, block)
    return torch.from_numpy(lent)


def _take_spare(count: int) -> torch.Tensor:
    with suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(_spare)):
            if count <= (block := _spare.pop()).numel() <= 1.5 * count:
                return block
            _spare.appendleft(block)
    return empty(count)


def _give_back(block: torch.Tensor) -> None:
    _spare.append(block)
    with suppress(IndexError):
        while sum(each.nbytes for each in _spare.copy()) > MOST_RECYCLED:
            _spare.popleft()


def floats(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [x if x.dtype is torch.float32 else x.float() for x in tensors]


def addresses(block: torch.Tensor, sizes: Iterable[int]) -> list[int]:
    """Of consecutive runs of floats, and of what follows them."""
    return [*accumulate([4 * size for size in sizes], initial=block.data_ptr())]
