from PIL import Image
from typer.testing import CliRunner

from examples.quickstart import app


def test_prints_the_pyramid_and_draws_the_influence(tmp_path):
    result = CliRunner().invoke(app, ["--no-pretrained", "--device", "cpu", "--output", str(tmp_path / "out.png")])
    assert result.exit_code == 0, result.output
    assert all(text in result.output for text in ("[1, 64, 75, 64]", "[1, 64, 19, 16]", "back end: cpu", " ms"))
    assert Image.open(tmp_path / "out.png").width > 1000
