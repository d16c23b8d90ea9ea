import json

import pytest
from PIL import Image, ImageDraw

COLOURS = {7: "red", 0: "blue"}
OBJECTS = [(7, [10, 20, 60, 40]), (0, [90, 10, 50, 70]), (7, [70, 40, 80, 50]), (0, [20, 30, 45, 45])]


@pytest.fixture
def document():
    """Four images with a rectangle each, and one with none."""
    return {
        "categories": [{"id": key, "name": name} for key, name in COLOURS.items()],
        "images": [{"id": 10 + i, "file_name": f"{i}.png", "width": 160, "height": 100} for i in range(5)],
        "annotations": [
            {"id": i, "image_id": 10 + i, "category_id": key, "bbox": list(box)} for i, (key, box) in enumerate(OBJECTS)
        ],
    }


@pytest.fixture
def folder(tmp_path, document):
    images = tmp_path / "data" / "images"
    images.mkdir(parents=True)
    for index in range(5):
        image = Image.new("RGB", (160, 100), "black")
        for key, (x, y, width, height) in OBJECTS[index : index + 1]:
            ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), COLOURS[key])
        image.save(images / f"{index}.png")
    (images.parent / "annotations.json").write_text(json.dumps(document))
    return images.parent
