import shutil
from pathlib import Path

import matplotlib
import pytest
import torch
from PIL import Image, ImageDraw

BOX, CORNERS = "0.5 0.5 0.5 0.5", "0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75"
LABELS = {"detect": BOX, "segment": CORNERS, "obb": CORNERS, "pose": f"{BOX} 0.5 0.5 2"}


@pytest.fixture(scope="session")
def ultralytics(tmp_path_factory):
    """The package, imported with its network use, installer and the user's settings kept out of the way."""
    home = tmp_path_factory.mktemp("ultralytics")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(home))
        open_image = Image.open
        import ultralytics.nn.tasks

        Image.open = open_image  # Its replacement tries to install a decoder when a later test opens a broken image.
        assert not ultralytics.utils.ONLINE, "ultralytics was imported before this fixture"
        # It downloads this font unless it is there already.
        font = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
        shutil.copy(font, ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf")
        yield ultralytics


@pytest.fixture
def in_a_scratch_folder(ultralytics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)  # Ultralytics sets its own.


@pytest.fixture
def yolo_data(tmp_path):
    def write(task="detect"):
        for folder in ("images", "labels"):
            (tmp_path / folder).mkdir()
        for index in range(4):
            image = Image.effect_noise((64, 64), 30).convert("RGB")
            ImageDraw.Draw(image).rectangle((16, 16, 48, 48), ("red", "blue")[index % 2])
            image.save(tmp_path / "images" / f"{index}.png")
            (tmp_path / "labels" / f"{index}.txt").write_text(f"{index % 2} {LABELS[task]}")
        lines = [f"path: {tmp_path}", "train: images", "val: images", "names: [red, blue]", "kpt_shape: [1, 3]"]
        (tmp_path / "data.yaml").write_text("\n".join(lines))
        return str(tmp_path / "data.yaml")

    return write
