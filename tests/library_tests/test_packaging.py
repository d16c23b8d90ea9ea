"""The project as users install it."""

import os
import re
import subprocess
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

import weave_fusion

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


@pytest.mark.slow
def test_a_wheel_runs_with_no_compiler_and_no_triton(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert Path("weave_fusion/py.typed") in install(wheel, tmp_path / "site")
    assert len(list((tmp_path / "site" / "weaveface").glob("*.safetensors"))) == 2
    (info,) = (tmp_path / "site").glob("*.dist-info")
    assert "the weave-fusion authors" in (info / "licenses" / "LICENSE").read_text()
    assert "non-commercial research only" in (info / "licenses" / "NOTICE").read_text()
    metadata = PathDistribution(info).metadata
    assert metadata["Version"] == weave_fusion.__version__
    assert re.fullmatch("MIT AND .*non-commercial.*", metadata["License-Expression"])
    assert not [line for line in metadata.get_all("Requires-Dist") if "<" in line and "'face'" in line]
    printed = subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path / "site", env=os.environ | {"PATH": ""})
    assert printed == b"cpu True\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_all_three_packages(tmp_path):
    files = install(f"git+{ROOT.as_uri()}", tmp_path)
    assert {path.parts[0] for path in files} == {"weave_fusion", "weave_kernels", "weaveface"}
    where = subprocess.check_output([sys.executable, "-c", "import weave_fusion as w; print(w.__file__)"], cwd=tmp_path)
    assert Path(where.decode().strip()).is_relative_to(tmp_path)


BEYOND_FACE = ["accelerate", "effdet", "matplotlib", "onnx", "onnxruntime", "psutil", "scipy", "timm"]


def weaveface_without(packages, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({packages})); import weaveface.__main__ as m; m.main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_the_face_extra_detects_and_the_command_names_what_is_missing(tmp_path):
    photo = ROOT / "docs" / "photo.jpg"
    assert "1 face, drawn" in weaveface_without(BEYOND_FACE, "detect", photo, "--draw", tmp_path).stdout
    assert weaveface_without(BEYOND_FACE, "--version").stdout == f"weaveface {weave_fusion.__version__}\n"
    for packages, arguments, extra in (
        (["typer"], ["--help"], "face"),
        (["pillow_heif"], ["detect", photo], "face"),
        (BEYOND_FACE, ["export", tmp_path / "w.onnx"], "all"),
    ):
        result = weaveface_without(packages, *arguments)
        assert result.returncode == 1
        assert re.fullmatch(rf'error: this needs \w+\. .* pip install "\.\[{extra}]"\n', result.stderr)
