"""The network's input convention: BGR, 0 to 255, less a mean."""

import torch
from torch import Tensor, nn

MEAN_BGR = (104.0, 117.0, 123.0)


def channel_constant(values: tuple[float, ...]) -> Tensor:
    """A per-channel value for a module to hold: it follows `.to()`, but stays out of weight files."""
    return nn.Buffer(torch.tensor(values).view(-1, 1, 1), persistent=False)


class Normalize(nn.Module):
    """RGB `[B, H, W, 3]` from 0 to 255, of any type, to the network's channels-last `[B, 3, H, W]`."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = channel_constant(MEAN_BGR)

    def forward(self, rgb: Tensor) -> Tensor:
        # On flat rows: flipping or broadcasting along an axis of three is several times slower.
        rows = torch.stack(rgb.unbind(-1)[::-1], dim=-1).flatten(2).to(self.mean.dtype)
        return rows.sub_(self.mean.flatten().repeat(rgb.shape[2])).view(rgb.shape).permute(0, 3, 1, 2)
