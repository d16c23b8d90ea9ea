import pytest
import torch

from helpers import assert_near
from weave_kernels.cpu.bfloat16 import CAN_MULTIPLY
from weave_kernels.cpu.functions import exp2
from weave_kernels.cpu.launch import Share, kernel
from weave_kernels.cpu.maps import Map, read_pixels, write_pixels
from weave_kernels.cpu.matrices import Matrix, blank, padded, unpad
from weave_kernels.cpu.products import accumulate, apply, weight, weight_gradient
from weave_kernels.cpu.simd import QUAD, Pointer, load_quad


@kernel
def apply_exp2(share: Share, x: Pointer) -> None:
    for item in range(share.first, share.stop):
        x[item * QUAD] = exp2(load_quad(x, item * QUAD))


def test_exp2_over_its_range_and_beyond():
    x = torch.linspace(-120, 120, 100 * QUAD)
    x[:9] = torch.tensor([-torch.inf, -1e30, -200, 0, 3, 200, 1e30, torch.inf, torch.nan])
    expected = x.exp2()
    apply_exp2(100, x)
    torch.testing.assert_close(x, expected, rtol=5e-7, atol=0, equal_nan=True)
    assert x[3:5].tolist() == [1, 8]


@kernel
def convert(share: Share, source: Map, target: Map, pixels: int) -> None:
    rows = blank(share.arena, pixels, source.channels)
    read_pixels(rows, source, 0, pixels)
    write_pixels(target, 0, rows, pixels)


def test_bfloat16_maps_round_as_pytorch_does():
    x = torch.randn(3, 37)
    x[0, :6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, -3.4e38, torch.nan, 0])
    x.view(torch.int32)[0, 5] = 0x7FFFFFFF  # A NaN that a carry would turn into zero.
    halves, back = torch.empty_like(x).bfloat16(), torch.empty_like(x)
    convert(1, Map.of(x), Map.of(halves), 3)
    convert(1, Map.of(halves), Map.of(back), 3)
    torch.testing.assert_close(back, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@kernel
def rounded_products(share: Share, a: Matrix, b: Matrix, d: Matrix, out: Pointer, outer: Pointer, rows: int) -> None:
    arena, depth, columns = share.arena, a.pitch, b.pitch
    found, total = blank(arena, rows, columns), blank(arena, depth, columns)
    apply(found, found, a, weight(arena, padded(arena, b.data, depth, columns), depth, True), rows)
    accumulate(weight_gradient(arena, total, depth, True), a, padded(arena, d.data, rows, columns), rows)
    unpad(out, found, rows, columns)
    unpad(outer, total, depth, columns)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (7, 33, 40), (101, 98, 64), (48, 15, 17)])
def test_products_round_only_their_factors(rows, depth, columns):
    a, b, d = factors = torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(rows, columns)
    out, outer = torch.empty_like(d), torch.empty_like(b)
    rounded_products(1, *(Matrix(x, x.shape[1]) for x in factors), out, outer, rows)
    a, b, d = ((x.bfloat16() if CAN_MULTIPLY else x).double() for x in factors)
    assert_near(out, a @ b)
    assert_near(outer, a.T @ d)
