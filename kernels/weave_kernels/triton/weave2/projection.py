"""From the tokens to the scan's inputs, and each chunk's own states. Rows are a chunk's tokens."""

import triton
import triton.language as tl

from weave_kernels.triton.functions import silu_slope
from weave_kernels.triton.tiles import (
    BLOCK,
    block_from,
    own_term,
    read,
    read_vector,
    stored,
    times,
    times_back,
    times_block_back,
    write,
    write_sum,
    zeros,
)
from weave_kernels.triton.weave2.description import CHUNK, NARROW, Shape, kernel, rows_of
from weave_kernels.triton.weave2.scan import summarise, write_steps


@kernel
def project(
    tokens: tl.tensor, in_proj: tl.tensor, in_bias: tl.tensor, projected: tl.tensor, steps: tl.tensor,
    states: tl.tensor, per_image: tl.int32, height: tl.int32, width: tl.int32, shape: Shape, for_scan: Shape,
) -> None:  # fmt: skip
    C: tl.constexpr = shape.channels
    content: tl.constexpr = shape.content
    chunk = tl.program_id(0)
    token = rows_of(chunk, shape)
    live = token - chunk // per_image * (per_image * CHUNK) < (height + 1) // 2 * ((width + 1) // 2) * 2
    given = (tokens, token, True, C, C)
    for first in range(0, content, BLOCK):
        output = block_from(first)
        x = times(zeros(output, shape), stored, given, (in_proj, content, C, C), output, shape)
        x = tl.where(live, x + read_vector(in_bias, output, content), 0.0)
        write(projected, token, True, output, content, content, x)
    for first in range(0, shape.heads, NARROW):
        head = block_from(first, NARROW)
        dt = times(zeros(head, shape), stored, given, (in_proj + content * C, shape.heads, C, C), head, shape)
        write_steps(steps, chunk, head, dt + read_vector(in_bias + content, head, shape.heads), live, shape)
    tl.debug_barrier()
    summarise(projected, steps, None, states, chunk, for_scan)


@triton.jit
def _add_heads(
    projected: tl.tensor, dcouplings: tl.tensor, dprojected: tl.tensor, token: tl.tensor, shape: Shape
) -> None:
    """Completes `dprojected` with the columns of B and C."""
    pairs: tl.constexpr = 2 * shape.states
    for first in range(0, pairs, BLOCK):
        column = block_from(first)
        d = zeros(column, shape)
        for head in range(shape.heads):
            d += read(dcouplings + head * pairs, token, True, column, pairs, shape.heads * pairs)
        d *= silu_slope(read(projected + 2 * shape.scanned, token, True, column, pairs, shape.content))
        write(dprojected + 2 * shape.scanned, token, True, column, pairs, shape.content, d)


@kernel
def project_back(
    tokens: tl.tensor, in_proj: tl.tensor, projected: tl.tensor, dprojected: tl.tensor, dcouplings: tl.tensor,
    dsteps: tl.tensor, dtokens: tl.tensor, proj_terms: tl.tensor, bias_terms: tl.tensor, programs: tl.int32,
    chunks: tl.int32, shape: Shape,
) -> None:  # fmt: skip
    C: tl.constexpr = shape.channels
    content: tl.constexpr = shape.content
    heads: tl.constexpr = shape.heads
    term = own_term(proj_terms, (content + heads) * C)
    for chunk in tl.range(tl.program_id(0), chunks, programs, disable_licm=True):
        token, again = rows_of(chunk, shape), chunk != tl.program_id(0)
        _add_heads(projected, dcouplings, dprojected, token, shape)
        tl.debug_barrier()
        given = (dprojected, token, True, content, content)
        for first in tl.range(0, content, BLOCK, disable_licm=True):
            output = block_from(first)
            write_sum(bias_terms, chunk, output, content, content + heads, stored(given, output, shape))
        for first in tl.range(0, heads, NARROW, disable_licm=True):
            head = block_from(first, NARROW)
            ddt = read(dsteps, token, True, head, heads, heads)
            write_sum(bias_terms + content, chunk, head, heads, content + heads, ddt)
        for first in tl.range(0, C, BLOCK, disable_licm=True):
            column = block_from(first)
            x = read(tokens, token, True, column, C, C)
            matrix = (in_proj, content, C, C)
            d = times_back(zeros(column, shape), stored, given, matrix, x, column, (term, again, True), shape)
            for first_head in tl.range(0, heads, NARROW, disable_licm=True):
                head = block_from(first_head, NARROW)
                d = times_block_back(
                    d, read(dsteps, token, True, head, heads, heads), head, (in_proj + content * C, heads, C, C), x,
                    column, (term + content * C, again, True), shape,
                )  # fmt: skip
            write(dtokens, token, True, column, C, C, d)
