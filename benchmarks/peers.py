"""What users run today: the scan as a per-token loop or on mamba-ssm's kernel, the authors' model, effdet's BiFPN."""

import copy
from importlib.util import find_spec
from typing import Any

import efficientdet  # noqa: F401  It makes effdet importable on every torch.

# isort: split
import torch
import torch.nn.functional as F
from effdet import get_efficientdet_config
from effdet.efficientdet import BiFpn
from torch import Tensor, nn

from weave_fusion import SS2D
from weave_fusion.ops.reference import in_mambas_layout, to_maps

HAS_MAMBA_SSM = find_spec("selective_scan_cuda") is not None


def per_token_loop(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor) -> Tensor:
    """The usual fallback without CUDA: every decay and input at once, then a Python loop."""
    x, dt = u.float(), F.softplus(delta.float() + bias[:, None])
    B, C = (each.float().repeat_interleave(len(A) // each.shape[1], 1) for each in (B, C))
    decays, drives = (dt[..., None] * A[:, None]).exp(), (dt * x)[..., None] * B.mT
    state, outputs = torch.zeros(()), []
    for token in range(u.shape[2]):
        state = decays[:, :, token] * state + drives[:, :, token]
        outputs.append(torch.einsum("bdn,bdn->bd", state, C[..., token]))
    return (torch.stack(outputs, 2) + D[:, None] * x).to(u.dtype)


def mambapy(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor) -> Tensor:
    """Its parallel scan, once per group, in float32."""
    from mambapy.mamba import MambaBlock

    dt, groups = F.softplus(delta.float() + bias[:, None]), B.shape[1]
    parts = zip(
        u.float().chunk(groups, 1),
        dt.chunk(groups, 1),
        A.chunk(groups),
        B.unbind(1),
        C.unbind(1),
        D.chunk(groups),
        strict=True,
    )
    outputs = [
        MambaBlock.selective_scan(None, x.mT, t.mT, a, b.float().mT, c.float().mT, d).mT for x, t, a, b, c, d in parts
    ]
    return torch.cat(outputs, 1).to(u.dtype)


class MambaKernel(torch.autograd.Function):
    """mamba-ssm's extension alone, without the package around it."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        import selective_scan_cuda

        ctx.differentiate = selective_scan_cuda.bwd
        out, chunk_states = selective_scan_cuda.fwd(*tensors[:6], None, tensors[6], True)
        ctx.save_for_backward(*tensors, chunk_states)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        *tensors, bias, chunk_states = ctx.saved_tensors
        return tuple(ctx.differentiate(*tensors, None, bias, dout.contiguous(), chunk_states, None, None, True, False))


class _AuthorsSS2D(SS2D):
    @torch.compiler.disable  # Neither a loop over tokens nor the extension can be compiled.
    def _scan(self, u: Tensor) -> Tensor:
        inputs, (batch, channels, height, width) = self.scan_inputs(u), u.shape
        inputs = inputs._replace(u=inputs.u.to(inputs.delta.dtype))
        y = (MambaKernel.apply if u.is_cuda else per_token_loop)(*in_mambas_layout(inputs))
        sequences = y.view(batch, self.scans, channels, -1).permute(0, 3, 1, 2)
        return to_maps(sequences, self.scans, height, width).sum(3).permute(0, 3, 1, 2).float()


def as_its_authors_run_it[Model: nn.Module](model: Model) -> Model:
    """A copy that runs layer by layer, with flipped copies, on mamba-ssm's kernel or else the loop."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, SS2D):
            module.__class__ = _AuthorsSS2D
    return model


def effdet_bifpn(inputs: int, width: int, size: tuple[int, int]) -> nn.Module:
    """Three convolutional layers over the levels of stride 8, 16 and 32."""
    config = get_efficientdet_config("efficientdet_d0")
    config.update({"max_level": 5, "num_levels": 3, "fpn_channels": width, "image_size": size})
    neck = BiFpn(config, [{"num_chs": inputs, "reduction": stride} for stride in (8, 16, 32)])
    neck.register_forward_pre_hook(lambda _, given: (list(given[0]),))  # It appends to the list that it is given.
    return neck
