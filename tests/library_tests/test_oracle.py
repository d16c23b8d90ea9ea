"""WMF against a NumPy version in float64, written from the model's description and sharing no code with it."""

import math

import numpy as np
import pytest
import torch

from helpers import BACKENDS, assert_near, device_of, perturbed
from weave_fusion import WMF, use_backend


def silu(x):
    return x / (1 + np.exp(-x))


def oracle(p, x1, x2, training):
    """`p` is a state dict of arrays. Inside, the channels are last."""

    def norm(x, name, mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]

    def layer_norm(x, name):
        return norm(x, name, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def batch_norm(x, name):
        running = (p[f"{name}.running_mean"], p[f"{name}.running_var"])
        return norm(x, name, *((x.mean((0, 1, 2)), x.var((0, 1, 2))) if training else running))

    p = {name.removeprefix("scan.").removeprefix("ss2d."): x for name, x in p.items()}
    (batch, channels, height, width), (scans, scanned, states) = x1.shape, p["A_log"].shape
    woven = np.empty((batch, height, 2 * width, channels))
    woven[:, :, 0::2], woven[:, :, 1::2] = x1.transpose(0, 2, 3, 1), x2.transpose(0, 2, 3, 1)
    woven = layer_norm(woven, "norm")
    x, z = np.split(batch_norm(woven[..., :scanned] @ p["in_proj.weight"][:, :, 0, 0].T, "in_bn"), 2, -1)
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    taps = (padded[:, i : i + height, j : j + 2 * width] * p["conv.weight"][:, 0, i, j] for i, j in np.ndindex(3, 3))
    u, y = silu(sum(taps) + p["conv.bias"]), np.zeros_like(x)
    rows, columns = list(np.ndindex(height, 2 * width)), [(i, j) for j, i in np.ndindex(2 * width, height)]
    orders = {1: [rows], 2: [rows, rows[::-1]], 4: [rows, columns, rows[::-1], columns[::-1]]}[scans]
    for k, order in enumerate(orders):
        h = np.zeros((batch, scanned, states))
        for i, j in order:
            low_rank, B, C = np.split(u[:, i, j] @ p["token_weight"][k].T, [-2 * states, -states], 1)
            dt = np.logaddexp(0, low_rank @ p["dt_weight"][k].T + p["dt_bias"][k])[:, :, None]
            h = np.exp(-dt * np.exp(p["A_log"][k])) * h + dt * u[:, i, j, :, None] * B[:, None]
            y[:, i, j] += (h * C[:, None]).sum(2) + p["skip"][k] * u[:, i, j]
    gated = layer_norm(y, "out_norm") * silu(z)
    woven[..., :scanned] = batch_norm(gated @ p["out_proj.weight"][:, :, 0, 0].T, "out_bn")
    mixed = np.concatenate((woven[:, :, 0::2], woven[:, :, 1::2]), 3) @ p["mix.weight"][:, :, 0, 0].T + p["mix.bias"]
    return (mixed * (1 + np.vectorize(math.erf)(mixed / math.sqrt(2))) / 2).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("scans", "training"), [(1, False), (2, True), (4, False)])
def test_output_and_the_slope_along_each_gradient(backend, scans, training):
    wmf = perturbed(WMF(8, scans=scans, d_state=3)).train(training)
    maps, dout = {name: torch.randn(2, 8, 2, 3) for name in ("x1", "x2")}, torch.randn(2, 8, 2, 3)
    arrays = {name: x.double().numpy() for name, x in (wmf.state_dict() | maps).items()}

    def exact(**changed):
        given = arrays | changed
        return oracle(given, given["x1"], given["x2"], training)

    maps = {name: x.to(device_of(backend)).requires_grad_() for name, x in maps.items()}
    with use_backend(backend):
        out = wmf.to(device_of(backend))(**maps)
    assert_near(out, torch.from_numpy(exact()))
    out.backward(dout.to(out))
    for name, x in (maps | dict(wmf.named_parameters())).items():
        gradient = x.grad.double().cpu().numpy()
        length = np.linalg.norm(gradient)
        assert length > 0, name
        for direction in (gradient / length, np.random.default_rng(0).normal(size=x.shape) / math.sqrt(x.numel())):
            ahead, behind = (exact(**{name: arrays[name] + step * direction}) for step in (1e-5, -1e-5))
            slope = ((ahead - behind) * dout.numpy()).sum() / 2e-5
            assert abs(slope - (gradient * direction).sum()) < 1e-4 * length, name
