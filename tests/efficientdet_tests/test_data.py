import json
import os

import pytest
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from examples.efficientdet import InputError
from examples.efficientdet.coco import read_labels
from examples.efficientdet.data import TrainingSet, collate
from examples.efficientdet.evaluation import Detection, coco_results, score
from weaveface.labels.coco import MAX_JSON_BYTES


def rewritten(folder, document):
    (folder / "annotations.json").write_text(json.dumps(document))
    return read_labels(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_other_tools_save_them_read_alike(folder, document, encoding):
    expected = read_labels(folder).photos
    for image in document["images"]:
        image["file_name"] = f"images\\{image['file_name']}"
    document["categories"] += [{"id": 99, "name": "red "}]
    document["annotations"][0]["category_id"] = 99.0
    (folder / "annotations.json").unlink()
    (folder / "._Labels.JSON").write_text("what macOS leaves in an archive")
    (folder / "Labels.JSON").write_text(json.dumps(document, indent=2), encoding, newline="\r\n")
    labels = read_labels(folder, images=folder)
    assert labels.photos == expected
    assert list(labels.category_ids) == ["red", "blue"]


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"file_name": "gone.png"}, r"1 of 5 images are missing.*gone\.png"),
        ("images", {"file_name": "../annotations.json"}, "cannot read the image"),
        ("images", {"file_name": None}, r"images\[1\] has no valid 'file_name'"),
        ("images", {"width": 320}, r"1\.png is 160 x 100 pixels, but was labelled at 320 x 100"),
        ("images", {"id": 10}, "two images have the id 10"),
        ("categories", {"id": 7}, "two categories have the id 7"),
        ("annotations", {"category_id": 3}, r"annotations\[1\] has the unknown category_id 3"),
        ("annotations", {"image_id": "11"}, r"annotations\[1\] has the unknown image_id '11'"),
        ("annotations", {"bbox": [1, 2, 3]}, "has the bbox"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "has the bbox"),
        ("annotations", {"bbox": [1, 2, "3", 4]}, "has the bbox"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "has the bbox"),
        ("annotations", {"bbox": [160, 2, 3, 4]}, r"1\.png.*outside"),
        ("annotations", {"iscrowd": "0"}, "iscrowd '0'"),
    ],
)
def test_a_bad_entry_is_named(folder, document, section, change, message):
    document[section][1].update(change)
    with pytest.raises(InputError, match=rf"annotations\.json: .*{message}"):
        rewritten(folder, document)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"images": [\n{"id": 1,', "not valid JSON.*line 2"), ("", "not valid JSON"), ("[]", "not a COCO annotation")],
)
def test_a_malformed_file_is_named(folder, text, message):
    (folder / "annotations.json").write_text(text)
    with pytest.raises(InputError, match=rf"annotations\.json: .*{message}"):
        read_labels(folder)


def test_ambiguous_and_oversized_data_is_refused(folder, document):
    for annotation in document["annotations"]:
        annotation["bbox"] = [0.1, 0.1, 0.5, 0.5]
    with pytest.raises(InputError, match="not in fractions"):
        rewritten(folder, document)
    Image.new("I;16", (160, 100)).save(folder / "images" / "0.png")
    with pytest.raises(InputError, match="more than 8 bits"):
        read_labels(folder)
    os.truncate(folder / "annotations.json", MAX_JSON_BYTES + 1)
    with pytest.raises(InputError, match="limit of 4 GiB"):
        read_labels(folder)
    (folder / "val.json").touch()
    with pytest.raises(InputError, match="holds 2 JSON files"):
        read_labels(folder)


def test_a_photo_is_turned_as_its_exif_says(folder):
    upright, exif = read_labels(folder).photos[0].open(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(folder / "images" / "0.png", exif=exif)
    assert read_labels(folder).photos[0].open().tobytes() == upright.tobytes()


def test_boxes_follow_their_pixels_through_flip_zoom_and_crop(folder):
    samples = TrainingSet(read_labels(folder).photos, ["blue", "red"], 128, (0.5, 1.5))
    for _ in range(30):
        image, boxes, numbers = samples[0]
        rows, columns = (image[0] > 0.1).nonzero().T  # Redder than halfway from black, and than the padding.
        seen = torch.stack([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1])
        assert (boxes[0] - seen).abs().max() <= 1
        assert numbers.tolist() == [2]


def test_crowds_and_boxes_without_area_are_not_trained_on(folder, document):
    document["annotations"][1]["iscrowd"] = 1
    document["annotations"][2]["bbox"][2] = 0
    samples = TrainingSet(rewritten(folder, document).photos, ["red", "blue"], 128, (1, 1))
    _, targets = collate([samples[index] for index in range(5)])
    assert targets["cls"].tolist() == [[1], [-1], [-1], [2], [-1]]


def test_scores_of_perfect_half_and_no_detections(folder):
    labels = read_labels(folder)
    perfect = [[Detection(box.xywh, box.name, 0.9) for box in photo.boxes] for photo in labels.photos]
    assert score(labels, perfect)["AP"] == pytest.approx(1)
    assert score(labels, perfect)["APl"] is None
    assert score(labels, [[d for d in found if d.name == "red"] for found in perfect])["AP"] == pytest.approx(0.5)
    assert score(labels, [[]] * 5)["AP"] == 0


def test_scores_equal_pycocotools_own_on_the_written_detections(shared):
    labels = read_labels(shared / "data" / "voc100")
    assert (len(labels.photos), sum(len(photo.boxes) for photo in labels.photos)) == (100, 273)
    found = [
        [
            Detection((torch.tensor(box.xywh) + 9 * torch.rand(4)).tolist(), box.name, torch.rand(()).item())
            for box in photo.boxes
        ]
        for photo in labels.photos
    ]
    truth = COCO(labels.file)
    scorer = COCOeval(truth, truth.loadRes(coco_results(labels, found)), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert list(score(labels, found).values()) == pytest.approx(scorer.stats.tolist())
