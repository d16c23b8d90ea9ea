import re
from pathlib import Path

import pytest

import weave_fusion

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in weave_fusion.__all__ if f"`{name}" not in manual] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
