"""The project as users install it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

USE = """
import sys
sys.modules.update(dict.fromkeys(["triton", "timm", "torchvision", "effdet", "ultralytics", "safetensors", "onnx"]))
import torch, weave_fusion, weave_kernels
from pathlib import Path
assert all(Path(package.__file__).parents[1] == Path.cwd() for package in (weave_fusion, weave_kernels))
x = torch.randn(1, 4, 9, requires_grad=True)
weave_fusion.selective_scan(x, x.exp(), -torch.ones(4, 4), x, x).sum().backward()
print(weave_fusion.backend_for(x), bool(x.grad.isfinite().all()))
"""


def install(source, target):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", target]
    subprocess.run([*pip, source], check=True)
    return sorted(path.relative_to(target) for path in target.glob("weave*/**/*") if path.suffix in (".py", ".typed"))


def test_a_wheel_runs_with_no_compiler_and_no_triton(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert Path("weave_fusion/py.typed") in install(wheel, tmp_path / "site")
    assert len(list((tmp_path / "site" / "weaveface").glob("*.safetensors"))) == 1
    printed = subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path / "site", env=os.environ | {"PATH": ""})
    assert printed == b"cpu True\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_all_three_packages(tmp_path):
    files = install(f"git+{ROOT.as_uri()}", tmp_path)
    assert {path.parts[0] for path in files} == {"weave_fusion", "weave_kernels", "weaveface"}
    where = subprocess.check_output([sys.executable, "-c", "import weave_fusion as w; print(w.__file__)"], cwd=tmp_path)
    assert Path(where.decode().strip()).is_relative_to(tmp_path)
