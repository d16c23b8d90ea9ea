import shutil
from pathlib import Path

import matplotlib
import pytest
from PIL import Image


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
