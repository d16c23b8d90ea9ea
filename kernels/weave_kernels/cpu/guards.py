"""The checking mode: each launch works on copies of its buffers, with a zone of NaNs on both sides of each.

A stray write shows in a zone, and a stray read as a NaN in the results. Scratch memory always has such zones.
"""

import numpy as np
import torch
from torch import Tensor

ENABLED = False
ZONE = 4096  # elements
_WORDS = {4: torch.int32, 2: torch.int16}
_PATTERNS = {4: 0x7FC0FFEE, 2: 0x7FEE}  # NaNs that no arithmetic makes anew, by their bytes.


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
            original = owner.detach().as_strided((stop,), (1,)).view(_WORDS[owner.itemsize]).numpy()[first:]
            copy = np.full(len(original) + 2 * ZONE, _PATTERNS[owner.itemsize], original.dtype)
            copy[ZONE:-ZONE] = original
            self._copies[key] = original, original.copy(), copy
        copy = self._copies[key][2]
        return copy.ctypes.data + copy.itemsize * (ZONE - first)

    def finish(self, kernel: str) -> None:
        """Copies back only what changed, since buffers may be interleaved."""
        for original, before, copy in self._copies.values():
            if any((zone != _PATTERNS[copy.itemsize]).any() for zone in (copy[:ZONE], copy[-ZONE:])):
                raise StrayWriteError(f"the kernel {kernel} wrote outside a buffer of {len(original)} elements")
            if (changed := copy[ZONE:-ZONE] != before).any():
                np.copyto(original, copy[ZONE:-ZONE], where=changed)
