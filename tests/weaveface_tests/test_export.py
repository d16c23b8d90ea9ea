import onnx
import onnxruntime
import torch

import weaveface
from weaveface.model.network import Candidates
from weaveface_tests.helpers import SMALL, relative_error, run


def test_export_runs_at_other_sizes_with_standard_operators(tmp_path, monkeypatch):
    network = weaveface.WeaveFace(SMALL)
    # Each deformable convolution takes seconds to trace, so two stand for the fifteen.
    network.ccpm[0].far = network.ccpm[0].middle[1] = network.ccpm[1] = network.ccpm[2] = torch.nn.Identity()
    monkeypatch.setattr("weaveface.weights.load", lambda _: network)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if ".offset." in name or ".mask." in name:
                parameter.normal_(std=0.3)
    command = ("export", tmp_path / "w.onnx", "--weights", "any")
    assert run(*command).exit_code == 0
    assert "already exists" in run(*command).stderr

    assert {node.domain for node in onnx.load(tmp_path / "w.onnx").graph.node} == {""}
    assert weaveface.__path__[0].encode() not in (tmp_path / "w.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "w.onnx")
    for shape in [(1, 1, 1, 3), (2, 97, 250, 3)]:
        rgb = torch.randint(256, shape, dtype=torch.uint8)
        outputs = session.run(["boxes", "scores", "landmarks"], {"image": rgb.numpy()})
        for actual, expected in zip(outputs, Candidates(network).eval()(rgb), strict=True):
            assert relative_error(torch.from_numpy(actual), expected) < 1e-4
