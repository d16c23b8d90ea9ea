"""The tensors that kernels work in."""

import ctypes
import mmap

import torch

_LARGE = 4 << 20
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
