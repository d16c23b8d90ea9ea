"""LayerNorm and BatchNorm on the planes of `tiles`."""

import triton
import triton.language as tl

from weave_kernels.triton.tiles import BLOCK, block_from, exists, read_vector, stored, write, write_sum

SETTLED_COLUMNS, _SETTLED_ROWS = tl.constexpr(4), tl.constexpr(1024)


@triton.jit
def row_moments(
    source: tl.constexpr, given: tl.tuple, columns: tl.constexpr, epsilon: tl.constexpr, shape: tl.tuple
) -> tl.tuple:
    """Each row's mean and inverse deviation. The source is read once."""
    mean, squares = tl.zeros((shape.rows, 1), tl.float32), tl.zeros((shape.rows, 1), tl.float32)
    for first in range(0, columns, BLOCK):
        column, count = block_from(first), tl.minimum(columns - first, BLOCK).to(tl.float32)
        x = source(given, column, shape)
        own_mean = tl.sum(x, 1, keep_dims=True) * (1 / count)
        centred, gap = tl.where(exists(column, columns), x - own_mean, 0.0), own_mean - mean
        share = count / (first + count)
        squares += tl.sum(centred * centred, 1, keep_dims=True) + gap * gap * (first * share)
        mean += gap * share
    return mean, tl.rsqrt(squares * (1 / columns) + epsilon)


@triton.jit
def layer_norm(x: tl.tensor, norm: tl.tuple, column: tl.tensor, columns: tl.constexpr) -> tl.tensor:
    """`norm` is the gain, the shift, and the `row_moments`."""
    return (x - norm[2]) * norm[3] * read_vector(norm[0], column, columns) + read_vector(norm[1], column, columns)


@triton.jit
def layer_norm_sums(
    d_plane: tl.tuple, x_plane: tl.tuple, norm: tl.tuple, dgain: tl.tensor, dshift: tl.tensor, tile: tl.tensor,
    shape: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """Writes the tile's terms of the weights' gradients, and gives the means that `layer_norm_back` takes out."""
    tl.debug_barrier()
    plain, along = tl.zeros((shape.rows, 1), tl.float32), tl.zeros((shape.rows, 1), tl.float32)
    for first in range(0, x_plane[3], BLOCK):
        column = block_from(first)
        d, unit = stored(d_plane, column, shape), (stored(x_plane, column, shape) - norm[2]) * norm[3]
        write_sum(dgain, tile, column, x_plane[3], x_plane[3], d * unit)
        write_sum(dshift, tile, column, x_plane[3], x_plane[3], d)
        d *= read_vector(norm[0], column, x_plane[3])
        plain += tl.sum(d, 1, keep_dims=True)
        along += tl.sum(d * unit, 1, keep_dims=True)
    tl.debug_barrier()
    return plain * (1 / x_plane[3]), along * (1 / x_plane[3])


@triton.jit
def layer_norm_back(
    d_plane: tl.tuple, x_plane: tl.tuple, norm: tl.tuple, means: tl.tuple, column: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    d = stored(d_plane, column, shape) * read_vector(norm[0], column, x_plane[3])
    return norm[3] * (d - means[0] - (stored(x_plane, column, shape) - norm[2]) * norm[3] * means[1])


@triton.jit
def batch_norm(
    norm: tl.tuple, first: tl.constexpr, column: tl.tensor, columns: tl.constexpr, epsilon: tl.constexpr
) -> tl.tuple:
    """From the gain, shift, mean and variance of the columns from `first` on: mean, inverse deviation, gain, shift."""
    variance = tl.where(exists(column, columns), read_vector(norm[3] + first, column, columns), 1.0)
    return (
        read_vector(norm[2] + first, column, columns), tl.rsqrt(variance + epsilon),
        read_vector(norm[0] + first, column, columns), read_vector(norm[1] + first, column, columns),
    )  # fmt: skip


@triton.jit
def normalised(x: tl.tensor, folded: tl.tuple) -> tl.tensor:
    return (x - folded[0]) * (folded[1] * folded[2]) + folded[3]


@triton.jit
def batch_norm_back(
    d: tl.tensor, x: tl.tensor, live: tl.tensor, folded: tl.tuple, sums: tl.tuple, first: tl.constexpr,
    column: tl.tensor, columns: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With the batch's own moments, `sums` is the gradients of the gain and the shift, and the count. Else it is ()."""
    if len(sums) > 0:
        share = 1 / tl.load(sums[2])
        along, plain = read_vector(sums[0] + first, column, columns), read_vector(sums[1] + first, column, columns)
        d -= plain * share + (x - folded[0]) * (folded[1] * along * share)
    return tl.where(live, d * (folded[1] * folded[2]), 0.0)


@triton.jit
def write_tally(
    tallies: tl.tensor, tile: tl.tensor, x: tl.tensor, live: tl.tensor, count: tl.tensor, column: tl.tensor,
    columns: tl.constexpr, epsilon: tl.constexpr,
) -> None:  # fmt: skip
    """A tally is the means of some rows, their inverse deviations and their count: what SyncBatchNorm exchanges."""
    share = 1 / count.to(tl.float32)
    mean = tl.sum(tl.where(live, x, 0.0), 0) * share
    centred = tl.where(live, x - mean, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 0) * share + epsilon)
    write(tallies, tile, True, column, columns, 2 * columns + 1, mean)
    write(tallies + columns, tile, True, column, columns, 2 * columns + 1, inverse)
    tl.store(tallies + tl.cast(tile, tl.int64) * (2 * columns + 1) + 2 * columns, count.to(tl.float32))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["means", "spreads", "counted"])
def settle(
    tallies: tl.tensor, means: tl.tensor, spreads: tl.tensor, counted: tl.tensor, rows: tl.int32,
    columns: tl.constexpr, epsilon: tl.constexpr, AS_TALLY: tl.constexpr,
) -> None:  # fmt: skip
    """Merges tallies. `spreads` gets the biased variances, or for a new tally the inverse deviations."""
    column = block_from(tl.program_id(0) * SETTLED_COLUMNS, SETTLED_COLUMNS)
    centre, real = read_vector(tallies, column, columns), exists(column, columns)
    gaps = tl.zeros((_SETTLED_ROWS, SETTLED_COLUMNS), tl.float32)
    squares, counts = tl.zeros_like(gaps), tl.zeros_like(gaps)
    for first in range(0, rows, _SETTLED_ROWS):
        row = first + tl.arange(0, _SETTLED_ROWS)[:, None]
        tally, inside = tallies + row.to(tl.int64) * (2 * columns + 1), (row < rows) & real
        count, gap = (
            tl.load(tally + 2 * columns + 0 * column, inside, 0.0),
            tl.load(tally + column, inside, 0.0) - centre,
        )
        inverse = tl.load(tally + columns + column, inside, 1.0)
        squares += tl.where(count > 0, count * (1 / (inverse * inverse) - epsilon + gap * gap), 0.0)
        gaps, counts = gaps + count * gap, counts + count
    total = tl.maximum(tl.sum(counts, 0), 1.0)
    shift = tl.sum(gaps, 0) / total
    variance = tl.maximum(tl.sum(squares, 0) / total - shift * shift, 0.0, tl.PropagateNan.ALL)
    tl.store(means + column, centre + shift, real)
    tl.store(spreads + column, tl.rsqrt(variance + epsilon) if AS_TALLY else variance, real)
    tl.store(counted + column, total, column == 0)


@triton.jit
def track(running: tl.tuple, norm: tl.tuple, counted: tl.tensor, columns: tl.constexpr) -> None:
    """`running` is a BatchNorm's mean, variance, count of batches and momentum. For one program to call."""
    count, batches = tl.load(counted), tl.load(running[2])
    for first in range(0, columns, BLOCK):
        column = block_from(first)
        mean, variance = read_vector(running[0], column, columns), read_vector(running[1], column, columns)
        mean += running[3] * (read_vector(norm[2], column, columns) - mean)
        variance += running[3] * (read_vector(norm[3], column, columns) * (count / (count - 1)) - variance)
        tl.debug_barrier()
        tl.store(running[0] + column, mean, exists(column, columns))
        tl.store(running[1] + column, variance, exists(column, columns))
    tl.store(running[2], batches + 1)
