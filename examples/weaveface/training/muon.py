"""Muon (Jordan et al., 2024): a matrix moves along its momentum with all singular values brought near one."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

# An odd quintic that, applied five times, takes (0, 1] to about [0.7, 1.2].
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 5
NARROWEST_MATRIX = 8
ADAM_RMS = 0.2  # Updates of AdamW's usual size let both share a learning rate (Liu et al., 2025).


def orthogonalise(matrices: Tensor) -> Tensor:
    """`[count, rows, columns]` with the same singular vectors, and singular values near one."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    linear, cubic, quintic = QUINTIC
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    """Muon for the groups marked `matrices`, and AdamW for the rest.

    PyTorch's own Muon takes no convolutions, and steps one small matrix at a time: here equal shapes go together.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, lr, betas=(0.9, 0.99), fused=True)
        self._step_supports_amp_scaling = False  # Only the fused AdamW kernel can undo a loss scale by itself.

    @classmethod
    def of(cls, network: nn.Module, lr: float, weight_decay: float, spared: Container[nn.Module] = ()) -> "Muon":
        """The matrices, which alone decay, are the weights of convolutions and linear layers that are not `spared`."""
        matrices = {
            module.weight
            for module in network.modules()
            if isinstance(module, nn.Conv2d | nn.Linear)
            and module not in spared
            and min(module.weight.shape[:2]) >= NARROWEST_MATRIX
        }
        groups = [
            {
                "params": [each for each in network.parameters() if (each in matrices) == chosen],
                "matrices": chosen,
                "weight_decay": weight_decay * chosen,
            }
            for chosen in (True, False)
        ]
        return cls(groups, lr)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"] if group.get("matrices") else ():
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._step_matrices(parameters, group["lr"], group["betas"][0], group["weight_decay"])
        super().step()

    def _step_matrices(self, parameters: list[Any], lr: Any, momentum: float, decay: float) -> None:
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None  # so that AdamW passes over it
            if not self.state[parameter]:  # AdamW expects a step in every state that it loads.
                self.state[parameter].update(step=parameter.new_zeros(()), exp_avg=torch.zeros_like(parameter))
        averages = [self.state[parameter]["exp_avg"] for parameter in parameters]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        ahead = torch.stack(gradients).lerp_(torch.stack(averages), momentum)
        updates = orthogonalise(ahead.flatten(2))
        torch._foreach_mul_(parameters, 1 - lr * decay)
        size = lr * ADAM_RMS * max(updates.shape[1:]) ** 0.5
        torch._foreach_add_(parameters, updates.mul(-size).reshape(ahead.shape).unbind())
