"""A file that is given another size than it was exported at is right, or refuses."""

import onnxslim
import pytest
import torch

from export_tests.formats import TRACED, Flat, assert_files_compute, at_least, write_files
from helpers import HAS_TORCHSCRIPT, perturbed, slow
from weave_fusion import FusionNode, Weave, selective_scan


def maps(batch, *sizes):
    return tuple(torch.randn(batch, 8, *size) for size in sizes)


def long_memory(fusion):
    """It spans the largest map."""
    if fusion == "weave2":
        return perturbed(FusionNode(8, fusion, resize="down", d_state=3, memory=(3, 20_000)))
    node = perturbed(FusionNode(8, resize="down", d_state=4, init="mamba"))
    node.fusion.scan.ss2d.A_log.data[:, :, 0] = -8
    return node


@pytest.mark.parametrize("fusion", ["weave", "weave2"])
def test_a_long_memory_at_far_larger_and_smaller_sizes(fusion, tmp_path):
    node = Flat(long_memory(fusion))
    # From a program of torch.export, OpenVINO's converter cannot take the check of free sizes.
    formats = [name for name in at_least(*TRACED) if name != "OpenVINO" or HAS_TORCHSCRIPT]
    files = write_files(node, maps(2, (6, 10), (12, 19)), tmp_path, formats, any_size=True)
    others = [maps(3, (7, 13), (13, 26)), maps(2, (200, 150), (400, 300))]
    # A program of torch.export keeps the conditions of its example: no size of 1, and padding on the same sides.
    edges = [maps(1, (1, 1), (2, 2)), maps(1, (3, 4), (7, 9))]
    assert_files_compute(node, files, tmp_path, others, may_refuse=edges)
    assert_files_compute(node, [file for file in files if file[0] != "torch.export"], tmp_path, edges)


@pytest.mark.parametrize("fusion", ["weave", "weave2"])
def test_onnxslim_keeps_each_padding_on_its_side(fusion, tmp_path):
    """Ultralytics runs it on every ONNX file."""
    node, example = Flat(long_memory(fusion)), maps(1, (6, 10), (12, 19))
    path = write_files(node, example, tmp_path, ["ONNX by tracing"])[0][1]
    onnxslim.slim(str(path), str(path))
    assert_files_compute(node, [("onnxruntime", path)], tmp_path, [example])


NEIGHBOURS = [(8, 12), (4, 6), (2, 3), (12, 18), (10, 12)]
PAIRS = [*(((4, 6), size) for size in NEIGHBOURS), ((1, 1), (1, 1))]


@pytest.mark.parametrize("name", [*TRACED, slow("ONNX by default")])
def test_sizes_that_call_for_another_resizing(name, tmp_path):
    def each_on_its_pair(nodes, *given):
        return [node(own, neighbour) for node, own, neighbour in zip(nodes, given[::2], given[1::2], strict=True)]

    # Each node is traced through another branch. The last is the adaptive pool, which ONNX has at fixed sizes only.
    resizes = [None, "down", None] + ([] if "ONNX" in name else ["down"])
    nodes = torch.nn.ModuleList(FusionNode(8, lambda _: Weave(), resize=resize) for resize in resizes)
    model, traced = Flat(perturbed(nodes), each_on_its_pair), [maps(2, *pair) for pair in PAIRS[: len(nodes)]]
    others = [sum([*traced[:i], maps(2, *pair), *traced[i + 1 :]], ()) for i in range(len(nodes)) for pair in PAIRS]
    files = write_files(model, sum(traced, ()), tmp_path, [name], any_size=True)
    assert_files_compute(model, files, tmp_path, [sum(traced, ())], may_refuse=others)


def test_selective_scan_at_other_lengths(tmp_path):
    def sequences(length):
        return torch.randn(2, 4, length), torch.randn(2, 4, length) - 5, *torch.randn(2, 2, 3, length)

    A = -torch.rand(4, 3)
    options = {"delta_softplus": True, "return_last_state": True}
    scan = Flat(None, lambda _, u, delta, B, C: selective_scan(u, delta, A, B, C, **options))
    files = write_files(scan, sequences(30), tmp_path, ["ONNX by tracing"], any_size=True)
    assert_files_compute(scan, files, tmp_path, [sequences(1), sequences(20_000)])
