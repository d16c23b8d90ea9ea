"""The gated selective scan over a whole feature map."""

import math
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weave_fusion.modules.layout import ChannelNorm, Device, as_map, as_tokens, channels_last, in_format_of
from weave_fusion.ops import backends, portable
from weave_fusion.ops.checks import require_choice, require_map, require_positive
from weave_fusion.ops.reference import read_in_order, state_dtype
from weave_fusion.ops.scan import MAX_STATES, ScanInputs, scan
from weave_fusion.ops.tracing import is_exported

Init = Literal["paper", "mamba"]


class SS2D(nn.Module):
    """Scans a `[batch, channels, height, width]` map as one sequence, and returns a map of the same shape.

    Args:
        scans: 1 reads the rows; 2 adds their reverse; 4 adds the columns and their reverse.
        d_state: states per channel, at most 256.
        init: "paper" starts with a state that halves at about every token, "mamba" with a memory of up to 1,000 tokens.
    """

    def __init__(
        self,
        channels: int,
        scans: int = 2,
        d_state: int = 16,
        init: Init = "paper",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(channels=channels, d_state=d_state)
        require_choice("scans", scans, (1, 2, 4))
        require_choice("init", init, get_args(Init))
        if d_state > MAX_STATES:
            raise ValueError(f"d_state must be at most {MAX_STATES}, not {d_state}")
        self.channels, self.scans, self.d_state, self.init = channels, scans, d_state, init
        self.rank = math.ceil(channels / 16)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Conv2d(channels, 2 * channels, 1, bias=False, **factory)
        self.in_bn = nn.BatchNorm2d(2 * channels, **factory)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, **factory)
        # Bare parameters, not Linear layers: hosts that re-initialise every Linear and Conv leave these alone.
        self.token_weight = nn.Parameter(torch.empty(scans, self.rank + 2 * d_state, channels, **factory))
        self.dt_weight = nn.Parameter(torch.empty(scans, channels, self.rank, **factory))
        self.dt_bias = nn.Parameter(torch.empty(scans, channels, **factory))
        self.A_log = nn.Parameter(torch.empty(scans, channels, d_state, **factory))
        self.skip = nn.Parameter(torch.empty(scans, channels, **factory))
        self.out_norm = ChannelNorm(channels, **factory)
        self.out_proj = nn.Conv2d(channels, channels, 1, bias=False, **factory)
        self.out_bn = nn.BatchNorm2d(channels, **factory)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.token_weight.uniform_(-(self.channels**-0.5), self.channels**-0.5)
        self.skip.fill_(1.0)
        if self.init == "paper":
            self.A_log.zero_()
            self.dt_weight.uniform_(0.0, 0.1)
            self.dt_bias.uniform_(0.0, 0.1)
        else:
            self.A_log.copy_(torch.arange(1, self.d_state + 1).log())
            self.dt_weight.uniform_(-(self.rank**-0.5), self.rank**-0.5)
            dt = self.dt_bias.float().uniform_(math.log(0.001), math.log(0.1)).exp()
            self.dt_bias.copy_(dt.expm1().log())

    def no_weight_decay(self) -> set[str]:
        """Decay would pull these towards a particular memory length rather than towards a simpler model."""
        return {"A_log", "dt_bias", "skip"}

    def extra_repr(self) -> str:
        return f"{self.channels}, scans={self.scans}, d_state={self.d_state}, init={self.init!r}"

    def forward(self, x: Tensor) -> Tensor:
        require_map("x", x, self.channels)
        content, gate = self.in_bn(self.in_proj(channels_last(x))).chunk(2, 1)
        u = F.silu(self.conv(content))
        y = self.out_norm(self._scan(u))
        return in_format_of(x, self.out_bn(self.out_proj(y.to(gate.dtype) * F.silu(gate))))

    def _scan(self, u: Tensor) -> Tensor:
        """The sum of all directions."""
        if is_exported() and backends.why_no_operators():
            return self._scan_for_export(u)
        return as_map(scan(self.scan_inputs(u))[0].flatten(1, 2).sum(2), u)

    def _scan_for_export(self, u: Tensor) -> Tensor:
        """Reorders u ahead of the projections: runtimes are slow to transpose, and those give three times as much."""
        (batch, _, height, width), wide = u.shape, state_dtype(u)
        pixels = u.permute(0, 2, 3, 1).unsqueeze(3)
        steps = portable.to_steps(torch.cat([read_in_order(pixels, k, self.scans) for k in range(self.scans)], 2))
        low_rank, B, C = (x @ steps for x in self.token_weight.split([self.rank, self.d_state, self.d_state], 1))
        dt = portable.softplus((self.dt_weight @ low_rank).to(wide) + self.dt_bias.unsqueeze(2))
        A = -self.A_log.to(wide).exp()
        _, y = portable.in_steps(A.new_zeros(batch, *A.shape), A, dt, steps.to(wide), B.to(wide), C.to(wide))
        total = self.skip.to(wide).sum(0) * as_tokens(u)
        for k, steps in enumerate(y.split(1, 2)):
            sequence = portable.from_steps(steps, height * width).reshape(batch, width, height, self.channels)
            total = total + read_in_order(sequence, k, self.scans)
        return as_map(total, u)

    def scan_inputs(self, u: Tensor) -> ScanInputs:
        """What each direction makes of a map."""
        (batch, _, height, width), tokens = u.shape, as_tokens(u).flatten(0, 1)
        per_token = F.linear(tokens, self.token_weight.flatten(0, 1)).unflatten(1, (self.scans, -1))
        low_rank, B, C = per_token.split([self.rank, self.d_state, self.d_state], 2)
        delta = torch.bmm(low_rank.transpose(0, 1), self.dt_weight.transpose(1, 2)).transpose(0, 1)
        shared = tokens.unsqueeze(1).expand_as(delta)
        shared, delta, B, C = (x.view(batch, height, width, self.scans, x.shape[2]) for x in (shared, delta, B, C))
        A = -self.A_log.to(state_dtype(u)).exp()
        return ScanInputs(shared, delta, A, B, C, self.skip, self.dt_bias, True, self.scans)


class PartialSS2D(nn.Module):
    """LayerNorm over all channels, then SS2D on the first `channels / divisor` of them. The rest pass as they are."""

    def __init__(
        self,
        channels: int,
        divisor: int = 2,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        require_positive(channels=channels, divisor=divisor)
        if channels % divisor:
            raise ValueError(f"the divisor {divisor} does not divide the {channels} channels")
        self.norm = ChannelNorm(channels, device=device, dtype=dtype)
        self.ss2d = SS2D(channels // divisor, device=device, dtype=dtype, **options)

    def forward(self, x: Tensor) -> Tensor:
        scanned, passed = self.norm(x).split([self.ss2d.channels, x.shape[1] - self.ss2d.channels], 1)
        return torch.cat((self.ss2d(scanned), passed), 1)


def no_decay_parameters(model: nn.Module) -> set[str]:
    """The names, as in `model.named_parameters()`, that the model's modules ask to keep out of weight decay.

    >>> sorted(no_decay_parameters(nn.Sequential(SS2D(8))))
    ['0.A_log', '0.dt_bias', '0.skip']
    """
    asked = {
        f"{prefix}.{name}" if prefix else name
        for prefix, module in model.named_modules()
        for name in getattr(module, "no_weight_decay", set)()
    }
    return asked & {name for name, _ in model.named_parameters()}
