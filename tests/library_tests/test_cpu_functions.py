import torch

from weave_kernels.cpu.functions import exp2
from weave_kernels.cpu.launch import Share, kernel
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
