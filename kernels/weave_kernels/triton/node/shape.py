"""What the node's kernels are compiled for. Pixel p is the tokens 2p, from the node's own level, and 2p + 1."""

from typing import Any, NamedTuple

import triton

kernel = triton.jit(do_not_specialize=["pixels", "height", "width", "source_height", "source_width", "programs"])


class Shape(NamedTuple):
    """Each field is a `tl.constexpr`."""

    rows: Any  # Of a tile.
    precision: Any
    channels: Any
    scanned: Any
    scans: Any
    states: Any
    rank: Any
    padded_rank: Any
    norm_epsilon: Any
    in_bn_epsilon: Any
    out_norm_epsilon: Any
    out_bn_epsilon: Any
