import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "hosts.md"


@pytest.mark.parametrize("heading", ["## timm", "### A hand-written detector"])
def test_the_examples_that_need_no_download_run(heading):
    code = re.search(f"\n{heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    assert "\nassert " in code
    exec(code, {})
