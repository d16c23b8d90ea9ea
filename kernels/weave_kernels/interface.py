"""What each kernel is given. A back end's module has these functions for an operator `name`:

    name_forward(inputs, *outputs, *saved)
    name_backward(inputs, *saved, *output_gradients, gradients)

They fill tensors that the caller has made, size their own scratch memory, and never see an empty input. `gradients`
has a tensor for each differentiable input: float32, but for a node's maps their own dtype. Those of a table are
flattened and joined. Tables are contiguous.

    operator    outputs    saved           inputs
    scan        y, last                    Any strides. Outputs are contiguous or, with 1 direction, tokens last.
    node        out        moments, kept   Channels-last maps. `moments` is filled only if the inputs' `measures`.
    weave2      out        moments, kept   As for `node`.
    deform      out                        Contiguous, as for the next two.
    sample      out
    attend      out                        It has no backward pass.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from weave_kernels.tables import table

WEIGHT_SUM_EPSILON = 1e-4
CPU_TILE = 32  # tokens
GPU_CHUNK = 128  # tokens between the states that a node keeps
WEAVE2_GPU_CHUNK = 32  # tokens that attend to each other
GPU_ALIGNMENT = 128  # bytes
WIDEST_VECTOR = 16
POINTS = 9  # that DCNv3 samples
GROUP_WIDTH = 16
GATE_SIZE = 7  # of CBAM's convolution
MOST_SAMPLED_PIXELS = 2**24  # Of a map with its border, since the CPU's kernels count them in float32.


class ScanInputs(NamedTuple):
    u: Tensor  # [batch, height, width, groups, channels]
    delta: Tensor  # like u
    A: Tensor  # [groups, channels, states]
    B: Tensor  # [batch, height, width, groups, states]
    C: Tensor  # like B
    skip: Tensor  # [groups, channels]
    bias: Tensor  # like skip
    softplus: bool
    directions: int

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.u, self.delta, self.A, self.B, self.C, self.skip, self.bias

    def with_tensors(self, tensors: Iterable[Tensor]) -> "ScanInputs":
        u, delta, A, B, C, skip, bias = tensors
        return ScanInputs(u, delta, A, B, C, skip, bias, self.softplus, self.directions)


class NodeSizes(NamedTuple):
    channels: int
    scans: int
    scanned: int
    states: int
    rank: int
    weighted: bool  # A bare WMF neither weights nor activates its inputs.


@table
class NodeWeights(NamedTuple):
    input_weights: Annotated[Tensor, lambda s: (2 if s.weighted else 0,)]
    norm_gain: Annotated[Tensor, lambda s: (s.channels,)]
    norm_shift: Annotated[Tensor, lambda s: (s.channels,)]
    in_proj: Annotated[Tensor, lambda s: (2 * s.scanned, s.scanned, 1, 1)]
    in_bn_gain: Annotated[Tensor, lambda s: (2 * s.scanned,)]
    in_bn_shift: Annotated[Tensor, lambda s: (2 * s.scanned,)]
    conv: Annotated[Tensor, lambda s: (s.scanned, 1, 3, 3)]
    conv_bias: Annotated[Tensor, lambda s: (s.scanned,)]
    token_proj: Annotated[Tensor, lambda s: (s.scans, s.rank + 2 * s.states, s.scanned)]
    dt_proj: Annotated[Tensor, lambda s: (s.scans, s.scanned, s.rank)]
    dt_bias: Annotated[Tensor, lambda s: (s.scans, s.scanned)]
    A_log: Annotated[Tensor, lambda s: (s.scans, s.scanned, s.states)]
    skip: Annotated[Tensor, lambda s: (s.scans, s.scanned)]
    out_norm_gain: Annotated[Tensor, lambda s: (s.scanned,)]
    out_norm_shift: Annotated[Tensor, lambda s: (s.scanned,)]
    out_proj: Annotated[Tensor, lambda s: (s.scanned, s.scanned, 1, 1)]
    out_bn_gain: Annotated[Tensor, lambda s: (s.scanned,)]
    out_bn_shift: Annotated[Tensor, lambda s: (s.scanned,)]
    mix: Annotated[Tensor, lambda s: (s.channels, 2 * s.channels, 1, 1)]
    mix_bias: Annotated[Tensor, lambda s: (s.channels,)]


@table
class Moments(NamedTuple):
    in_mean: Annotated[Tensor, lambda s: (2 * s.scanned,)]
    in_variance: Annotated[Tensor, lambda s: (2 * s.scanned,)]
    out_mean: Annotated[Tensor, lambda s: (s.scanned,)]
    out_variance: Annotated[Tensor, lambda s: (s.scanned,)]

    @classmethod
    def viewing(cls, moments: Tensor) -> "Moments":
        """Of `[2, 3 * scanned]`: the means, then the variances."""
        split = moments.shape[1] // 3 * 2
        return cls(moments[0, :split], moments[1, :split], moments[0, split:], moments[1, split:])


def plane_shapes(sizes: NodeSizes, pixels: int, multiple: int = 1) -> dict[str, tuple[int, int]]:
    """The rows and columns of what a node keeps for its backward pass. A pixel is two tokens."""
    counts = (sizes.channels, sizes.scanned, sizes.channels - sizes.scanned)
    channels, scanned, passed = (round_up(count, multiple) for count in counts)
    return {
        "entered": (2 * pixels, 2 * scanned),  # The scan's input, then its gate, both before BatchNorm.
        "passed": (2 * pixels, passed),
        "y": (2 * pixels, scanned),  # The sum of the scans.
        "projected": (2 * pixels, scanned),
        "mixed": (pixels, channels),
    }


def checkpoint_floats(tokens: int, groups: int, channels: int, states: int) -> int:
    """Room for a CPU scan's state before each tile of one image's tokens."""
    return groups * ceil_div(tokens, CPU_TILE) * round_up(channels, WIDEST_VECTOR) * round_up(states, 4)


def with_range(storage: torch.dtype) -> torch.dtype:
    """For the scan's output, since a long memory can overflow float16."""
    return torch.float32 if storage is torch.float16 else storage


def gpu_scan_inputs(sizes: NodeSizes, pixels: int, storage: torch.dtype) -> dict[str, tuple[int, torch.dtype]]:
    per_scan = {"low": sizes.rank, "delta": sizes.scanned, "couplings": 2 * sizes.states}
    columns = {"u": sizes.scanned} | {name: sizes.scans * count for name, count in per_scan.items()}
    return {name: (2 * pixels * count, storage) for name, count in columns.items()}


def gpu_kept(sizes: NodeSizes, shape: Sequence[int], storage: torch.dtype) -> dict[str, tuple[int, torch.dtype]]:
    """The elements and dtype of what a node keeps on a GPU. In float32 it has no room for the scan's inputs."""
    batch, channels, height, width = shape
    pixels, boundaries = batch * height * width, batch * (ceil_div(2 * height * width, GPU_CHUNK) + 1)
    return {
        "activated": (2 * pixels * channels, storage),  # Before LayerNorm.
        "spreads": (4 * pixels, torch.float32),  # Each token's mean and inverse deviation there.
        "entered": (4 * pixels * sizes.scanned, storage),
        "states": (boundaries * sizes.scans * sizes.scanned * sizes.states, torch.float32),
        "y": (2 * pixels * sizes.scanned, with_range(storage)),
        "projected": (2 * pixels * sizes.scanned, storage),
        "slope": (pixels * channels, storage),  # GELU's.
        "counted": (1, torch.float32),  # The tokens of the batch, in all processes.
    } | ({} if storage is torch.float32 else gpu_scan_inputs(sizes, pixels, storage))


def kept_floats(own: Tensor, sizes: NodeSizes, gpu_storage: torch.dtype | None = None) -> int:
    """On a CPU the planes, with room to pad their rows to whole vectors, and then the scan's checkpoints."""
    if gpu_storage is not None:
        parts = gpu_kept(sizes, own.shape, gpu_storage).values()
        return sum([count * dtype.itemsize + GPU_ALIGNMENT for count, dtype in parts]) // 4
    batch, _, height, width = own.shape
    planes = sum(rows * columns for rows, columns in plane_shapes(sizes, height * width, WIDEST_VECTOR).values())
    checkpoints = checkpoint_floats(2 * height * width, sizes.scans, sizes.scanned, sizes.states)
    return batch * (planes + checkpoints)


class Epsilons(NamedTuple):
    norm: float
    in_bn: float
    out_norm: float
    out_bn: float


class GpuOptions(NamedTuple):
    """Given the BatchNorms' counts of batches, the kernels update those and the running moments, in place."""

    storage: torch.dtype | None = None  # Of the planes and the products. None for the CPU's kernels.
    in_batches: Tensor | None = None
    out_batches: Tensor | None = None
    in_momentum: float = 0.0
    out_momentum: float = 0.0
    group: str = ""  # The name of SyncBatchNorm's process group.


class NodeInputs(NamedTuple):
    own: Tensor  # [batch, channels, height, width]
    neighbour: Tensor  # Resized bilinearly, or pooled to half its size.
    weights: NodeWeights
    running: Moments
    epsilons: Epsilons
    pools: bool
    measures: bool  # To normalise with the batch's own moments.
    kept: int  # 0, or `kept_floats`. Inductor's disk cache sees an operator's arguments, but not its code.
    dtype: torch.dtype  # Of the output.
    gpu: GpuOptions = GpuOptions()

    @property
    def sizes(self) -> NodeSizes:
        weights = self.weights
        scans, scanned, states = weights.A_log.shape
        weighted = weights.input_weights.numel() > 0
        return NodeSizes(self.own.shape[1], scans, scanned, states, weights.dt_proj.shape[2], weighted)

    def moments_in_use(self, measured: Tensor) -> Moments:
        return Moments.viewing(measured) if self.measures else self.running


class Weave2Sizes(NamedTuple):
    channels: int
    heads: int
    head_width: int
    states: int
    weighted: bool

    @property
    def scanned(self) -> int:
        return self.heads * self.head_width

    @property
    def projected(self) -> int:
        """u, the gate, B, C, and a step for each head."""
        return 2 * self.scanned + 2 * self.states + self.heads


@table
class Weave2Weights(NamedTuple):
    input_weights: Annotated[Tensor, lambda s: (2 if s.weighted else 0,)]
    in_proj: Annotated[Tensor, lambda s: (s.projected, s.channels)]
    in_bias: Annotated[Tensor, lambda s: (s.projected,)]
    norm_gain: Annotated[Tensor, lambda s: (s.scanned,)]
    norm_shift: Annotated[Tensor, lambda s: (s.scanned,)]
    out_proj: Annotated[Tensor, lambda s: (s.channels, 2 * s.scanned)]
    depthwise: Annotated[Tensor, lambda s: (s.channels, 1, 3, 3)]
    pointwise: Annotated[Tensor, lambda s: (s.channels, s.channels, 1, 1)]
    bn_gain: Annotated[Tensor, lambda s: (s.channels,)]
    bn_shift: Annotated[Tensor, lambda s: (s.channels,)]


@table
class Weave2Moments(NamedTuple):
    mean: Annotated[Tensor, lambda s: (s.channels,)]
    variance: Annotated[Tensor, lambda s: (s.channels,)]


class Weave2Inputs(NamedTuple):
    """As `NodeInputs`. The head width and the states are multiples of `WIDEST_VECTOR`."""

    own: Tensor
    neighbour: Tensor
    weights: Weave2Weights
    running: Weave2Moments
    heads: int
    norm_epsilon: float
    bn_epsilon: float
    pools: bool
    measures: bool
    kept: int  # 0, or `weave2_kept_floats`.
    dtype: torch.dtype
    gpu: GpuOptions = GpuOptions()  # Its one BatchNorm is the `out` one.

    @property
    def sizes(self) -> Weave2Sizes:
        weights, heads = self.weights, self.heads
        scanned, weighted = weights.norm_gain.shape[0], weights.input_weights.numel() > 0
        states = (weights.in_bias.shape[0] - heads) // 2 - scanned
        return Weave2Sizes(self.own.shape[1], heads, scanned // heads, states, weighted)


def weave2_planes(sizes: Weave2Sizes, batch: int, height: int, width: int, multiple: int) -> dict[str, tuple[int, int]]:
    """The rows and columns of what `weave2` keeps for its backward pass. A cell of 2x2 pixels is two tokens."""
    pixels, tokens = batch * height * width, 2 * batch * ceil_div(height, 2) * ceil_div(width, 2)
    channels, projected, heads = (round_up(count, multiple) for count in (sizes.channels, sizes.projected, sizes.heads))
    return {
        "tokens": (tokens, channels),
        "projected": (tokens, projected),
        "activated": (tokens, projected + heads),  # After the steps come their decays.
        "scans": (tokens, 2 * sizes.scanned),  # Each direction's output.
        "summed": (pixels, channels),  # Both levels and the context.
        "convolved": (pixels, channels),
        "mixed": (pixels, channels),
    }


def weave2_chunks(height: int, width: int) -> int:
    """Of one image, on a GPU."""
    return ceil_div(2 * ceil_div(height, 2) * ceil_div(width, 2), WEAVE2_GPU_CHUNK)


def weave2_gpu_kept(
    sizes: Weave2Sizes, shape: Sequence[int], storage: torch.dtype
) -> dict[str, tuple[int, torch.dtype]]:
    """The elements and dtype of what `weave2` keeps on a GPU."""
    batch, channels, height, width = shape
    whole_map, chunks = batch * channels * height * width, batch * weave2_chunks(height, width)
    tokens, scanned = chunks * WEAVE2_GPU_CHUNK, sizes.scanned
    return {
        "resized": (whole_map, storage),  # The neighbour.
        "winners": (whole_map, torch.int8),  # Of its pool.
        "tokens": (tokens * channels, storage),
        "projected": (tokens * (sizes.projected - sizes.heads), storage),
        "steps": (4 * tokens * sizes.heads, torch.float32),
        "states": (2 * chunks * scanned * sizes.states, torch.float32),
        "y": (tokens * scanned, with_range(storage)),
        "gated": (tokens * scanned, storage),
        "summed": (whole_map, storage),
        "convolved": (whole_map, storage),
        "mixed": (whole_map, storage),
        "counted": (1, torch.float32),  # The pixels of the batch, in all processes.
    }


def weave2_kept_floats(own: Tensor, sizes: Weave2Sizes, gpu_storage: torch.dtype | None = None) -> int:
    if gpu_storage is not None:
        parts = weave2_gpu_kept(sizes, own.shape, gpu_storage).values()
        return sum([count * dtype.itemsize + GPU_ALIGNMENT for count, dtype in parts]) // 4
    batch, _, height, width = own.shape
    return sum([rows * columns for rows, columns in weave2_planes(sizes, batch, height, width, WIDEST_VECTOR).values()])


class DeformableSizes(NamedTuple):
    channels: int
    out_channels: int


@table
class DeformableWeights(NamedTuple):
    input_proj: Annotated[Tensor, lambda s: (s.channels, s.channels)]
    input_bias: Annotated[Tensor, lambda s: (s.channels,)]
    conv: Annotated[Tensor, lambda s: (s.channels, 1, 3, 3)]
    conv_bias: Annotated[Tensor, lambda s: (s.channels,)]
    norm_gain: Annotated[Tensor, lambda s: (s.channels,)]
    norm_shift: Annotated[Tensor, lambda s: (s.channels,)]
    offset: Annotated[Tensor, lambda s: (s.channels // GROUP_WIDTH * POINTS * 2, s.channels)]
    offset_bias: Annotated[Tensor, lambda s: (s.channels // GROUP_WIDTH * POINTS * 2,)]
    mask: Annotated[Tensor, lambda s: (s.channels // GROUP_WIDTH * POINTS, s.channels)]
    mask_bias: Annotated[Tensor, lambda s: (s.channels // GROUP_WIDTH * POINTS,)]
    output_proj: Annotated[Tensor, lambda s: (s.out_channels, s.channels)]  # With any narrowing folded in.
    output_bias: Annotated[Tensor, lambda s: (s.out_channels,)]


class DeformInputs(NamedTuple):
    x: Tensor  # [batch, height, width, channels]
    weights: DeformableWeights
    epsilon: float

    @property
    def sizes(self) -> DeformableSizes:
        return DeformableSizes(self.x.shape[3], self.weights.output_proj.shape[0])


@table
class SampleInputs(NamedTuple):
    """Its sizes are `(batch, height, width, groups)`."""

    values: Annotated[Tensor, lambda s: (*s, GROUP_WIDTH)]
    offsets: Annotated[Tensor, lambda s: (*s, POINTS, 2)]
    logits: Annotated[Tensor, lambda s: (*s, POINTS)]


class AttentionSizes(NamedTuple):
    channels: int
    hidden: int


@table
class AttentionWeights(NamedTuple):
    first: Annotated[Tensor, lambda s: (s.hidden, s.channels)]
    first_bias: Annotated[Tensor, lambda s: (s.hidden,)]
    second: Annotated[Tensor, lambda s: (s.channels, s.hidden)]
    second_bias: Annotated[Tensor, lambda s: (s.channels,)]
    conv: Annotated[Tensor, lambda _: (1, 2, GATE_SIZE, GATE_SIZE)]
    norm_gain: Annotated[Tensor, lambda _: (1,)]
    norm_shift: Annotated[Tensor, lambda _: (1,)]
    mean: Annotated[Tensor, lambda _: (1,)]
    variance: Annotated[Tensor, lambda _: (1,)]


class AttendInputs(NamedTuple):
    x: Tensor  # [batch, height, width, channels]
    weights: AttentionWeights
    epsilon: float

    @property
    def sizes(self) -> AttentionSizes:
        return AttentionSizes(self.x.shape[3], self.weights.first.shape[0])


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
