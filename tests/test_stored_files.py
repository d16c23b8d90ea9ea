"""What users stored with the release of format version 1 opens, resumes and computes the same.

That release is taken from git, and writes the files itself.
"""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from efficientdet_tests.conftest import document, folder  # noqa: F401
from helpers import assert_near
from hosts_tests.conftest import ultralytics  # noqa: F401
from weaveface_tests.helpers import write_toy_dataset

RELEASE, ROOT = "f77f23b", Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(code, action, files, *arguments):
    packages = os.pathsep.join(str(code / part) for part in ("src", "kernels", "examples", ""))
    command = [sys.executable, Path(__file__).with_name("stored_files.py"), action, files, *arguments]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, cwd=files, check=True)
    results = torch.load(files / f"{action}.pt")
    assert Path(results.pop("code")).is_relative_to(code)
    return results


@pytest.mark.usefixtures("ultralytics")
def test_files_of_the_release(tmp_path, folder):  # noqa: F811
    archive = subprocess.check_output(["git", "archive", RELEASE, "src", "kernels", "examples"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(tmp_path / "release", filter="data")
    data = (write_toy_dataset(tmp_path / "faces"), folder)
    then, now = run(tmp_path / "release", "store", tmp_path, *data), run(ROOT, "open", tmp_path, *data)
    assert then.keys() == now.keys()
    for name, expected in then.items():
        assert expected.any(), name
        assert_near(now[name], expected, name=name)
