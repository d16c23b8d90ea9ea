"""Brings `[batch, height, width, groups, size]` tensors into the kernels' layout, one row per token, and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 64


@triton.jit(do_not_specialize=["rows", "columns", "batch_stride", "group_stride", "row_stride"])
def _transpose(
    source: tl.tensor, target: tl.tensor, rows: tl.int64, columns: tl.int64, batch_stride: tl.int64,
    group_stride: tl.int64, row_stride: tl.int64, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`[batch, groups, rows, columns]` with adjacent columns to a contiguous `[batch, columns, groups, rows]`."""
    column_blocks, row_blocks = tl.cdiv(columns, BLOCK), tl.cdiv(rows, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    column = program % column_blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = program // column_blocks % row_blocks * BLOCK + tl.arange(0, BLOCK)[:, None]
    matrix = program // (column_blocks * row_blocks)
    batch, group, inside = matrix // GROUPS, matrix % GROUPS, (row < rows) & (column < columns)
    block = tl.load(source + batch * batch_stride + group * group_stride + row * row_stride + column, inside)
    tl.store(target + ((batch * columns + column) * GROUPS + group) * rows + row, block, inside)


def _transpose_into(target: Tensor, source: Tensor) -> None:
    batch, groups, rows, columns = source.shape
    programs = batch * groups * triton.cdiv(rows, _BLOCK) * triton.cdiv(columns, _BLOCK)
    with torch.cuda.device_of(source):
        _transpose[(programs,)](source, target, rows, columns, *source.stride()[:3], groups, _BLOCK, num_warps=8)


def as_rows(x: Tensor) -> Tensor:
    """The tensor itself if it is contiguous, else a contiguous copy."""
    if x.is_contiguous():
        return x
    sequences = x.flatten(1, 2)
    if sequences.stride(1) != 1:
        return x.contiguous()
    rows = x.new_empty(x.shape)
    _transpose_into(rows, sequences.permute(0, 2, 3, 1))
    return rows


def writable(output: Tensor) -> Tensor:
    """Where a kernel can write what `deliver` then puts in `output`."""
    return output if output.is_contiguous() else output.new_empty(output.shape)


def deliver(output: Tensor, written: Tensor) -> None:
    """An output that is not contiguous has its tokens last."""
    if written is not output:
        _transpose_into(output, written.flatten(3).flatten(1, 2).unsqueeze(1))
