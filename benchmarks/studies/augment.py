"""Study 3's augmentation: drawn on the host, and applied to a whole batch on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def draw_changes(objects: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A zoom, shift and mirroring for each image, as `affine_grid` takes them; its gain; and the objects still seen.

    A row of objects is `x1 y1 x2 y2` from 0 to 1, and a class, which is -1 for padding.
    """
    zoom, mirror, gain, *shift = torch.rand(5, len(objects), 1).unbind()
    scale = (0.7 + 0.8 * zoom) * torch.cat((torch.where(mirror < 0.5, -1, 1), torch.ones_like(mirror)), 1)
    offset = 0.8 * torch.cat(shift, 1) - 0.4
    inverse = torch.cat((torch.diag_embed(1 / scale), (-offset / scale).unsqueeze(2)), 2)
    corners = (2 * objects[..., :4].unflatten(2, (2, 2)) - 1) * scale[:, None, None] + offset[:, None, None]
    is_seen = (corners.mean(2).abs() < 1).all(2) & (objects[..., 4] >= 0)
    moved = torch.cat(((corners.sort(2).values.clamp(-1, 1).flatten(2) + 1) / 2, objects[..., 4:]), 2)
    return inverse, 0.7 + 0.6 * gain, [rows[seen] for rows, seen in zip(moved, is_seen, strict=True)]


def apply_changes(images: Tensor, inverse: Tensor, gain: Tensor) -> Tensor:
    grid = F.affine_grid(inverse, list(images.shape), align_corners=False)
    changed = F.grid_sample(images.float(), grid, align_corners=False) * gain[..., None, None]
    return changed.contiguous(memory_format=torch.channels_last)
