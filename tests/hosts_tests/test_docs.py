import re
from pathlib import Path

import pytest

from hosts_tests.support import QUICK
from hosts_tests.tiny import TINY
from weave_fusion.hosts.gated import gates_of

PAGE = Path(__file__).parents[2] / "docs" / "hosts.md"

pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


def example(heading):
    return re.search(f"\n{re.escape(heading)}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    "heading", ["## timm", "## segmentation-models-pytorch", "## Any other model", "### A hand-written detector"]
)
def test_the_examples_that_need_no_download_run(heading):
    assert "\nassert " in example(heading)
    exec(example(heading), {})


def test_the_transformers_example_runs():
    TINY["RT-DETR"]().save_pretrained("PekingU/rtdetr_r18vd")
    exec(example("## transformers"), names := {})
    assert len(gates_of(names["model"])) == 3


def test_the_comparison_runs(ultralytics, yolo_data):
    ultralytics.YOLO("yolo11n.yaml").save("yolo11n.pt")
    code = example("## Does it help?").replace("coco8.yaml", yolo_data()).replace("epochs=10", "epochs=1, **QUICK")
    exec(code.replace("val()", "val(**QUICK)"), names := {"QUICK": QUICK})
    assert list(names["scores"]) == ["host", "sum", "weave2", "weave2, gates closed"]
    assert not any("weave" in key for key in ultralytics.YOLO("plain.pt").state_dict())
