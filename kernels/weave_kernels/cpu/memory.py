"""The tensors that kernels work in."""

import ctypes
import mmap
import threading

import torch

MOST_RETAINED = 128 << 20
_LARGE = 4 << 20
_retained = threading.local()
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
