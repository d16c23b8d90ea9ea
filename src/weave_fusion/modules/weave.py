"""`weave` and `deweave` as modules."""

from torch import Tensor, nn

from weave_fusion.ops.weave import deweave, weave


class Weave(nn.Module):
    """Interleaves two `[..., W]` maps into one `[..., 2W]` map, even columns from the first."""

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return weave(x1, x2)


class Deweave(nn.Module):
    """The exact inverse of `Weave`."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return deweave(x)
