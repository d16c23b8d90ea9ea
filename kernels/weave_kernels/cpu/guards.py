"""The checking mode: each launch works on copies of its buffers, with a zone of NaNs on both sides of each.

A stray write shows in a zone, and a stray read as a NaN in the results. Scratch memory always has such zones.
"""

import numpy as np
from torch import Tensor

ENABLED = False
ZONE = 4096  # floats
_PATTERN = np.uint32(0x7FC0FFEE)  # A NaN that no arithmetic makes anew.


class StrayWriteError(RuntimeError):
    """A kernel wrote outside its buffers."""


def _extent(x: Tensor) -> int:
    return x.numel() and 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


class Guarded:
    """The copies for one launch."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, int, int], tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def locate(self, owner: Tensor, span: tuple[int, int] | None) -> int:
        """Where the owner would start, if the copy of its span were a part of it."""
        first, stop = span or (0, _extent(owner))
        if (key := (owner.data_ptr(), first, stop)) not in self._copies:
            original = owner.detach().as_strided((stop,), (1,)).numpy()[first:].view(np.uint32)
            copy = np.full(len(original) + 2 * ZONE, _PATTERN)
            copy[ZONE:-ZONE] = original
            self._copies[key] = original, original.copy(), copy
        copy = self._copies[key][2]
        return copy.ctypes.data + copy.itemsize * (ZONE - first)

    def finish(self, kernel: str) -> None:
        """Copies back only what changed, since buffers may be interleaved."""
        for original, before, copy in self._copies.values():
            if (copy[:ZONE] != _PATTERN).any() or (copy[-ZONE:] != _PATTERN).any():
                raise StrayWriteError(f"the kernel {kernel} wrote outside a buffer of {len(original)} floats")
            if (changed := copy[ZONE:-ZONE] != before).any():
                np.copyto(original, copy[ZONE:-ZONE], where=changed)
