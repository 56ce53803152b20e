import json

import pytest

from dgod_d2.data.formats.coco import write_coco
from dgod_d2.data.formats.coco_detections import read_coco_detections
from dgod_d2.errors import DGODError

DETECTION = {"file_name": "a.jpg", "category_name": "car", "bbox": [10, 20, 40, 20]}


def read_content(directory, content):
    (directory / "detections.json").write_text(json.dumps(content))
    return read_coco_detections(directory / "detections.json")


@pytest.mark.parametrize(
    ("fields", "xyxy", "score", "iscrowd"),
    [
        ({}, (10, 20, 50, 40), 1, False),
        ({"score": 0, "iscrowd": 1}, (10, 20, 50, 40), 0, True),
        ({"score": "0.5", "ignore": 1}, (10, 20, 50, 40), 0.5, True),
        ({"bbox": [10, 20, 50, 40], "bbox_mode": 0}, (10, 20, 50, 40), 1, False),
        ({"attributes": {"rotation": 90}}, (20, 10, 40, 50), 1, False),
    ],
)
def test_detection_list_keeps_geometry_scores_and_crowds(tmp_path, fields, xyxy, score, iscrowd):
    dataset = read_content(tmp_path, [DETECTION | {"file_name": "b.jpg", "category_name": "bus"}, DETECTION | fields])
    assert list(dataset.category_ids) == ["bus", "car"]
    assert [sample.file_name for sample in dataset.samples] == ["b.jpg", "a.jpg"]
    [box] = dataset.samples[1].boxes
    assert (box.name, box.xyxy, box.extras["score"], box.iscrowd) == ("car", pytest.approx(xyxy), score, iscrowd)


def test_pseudo_label_file_round_trips(tmp_path):
    record = {"file_name": "a.tif", "image_id": 7, "height": 50, "width": 60, "window": [0, 0, 60, 50]}
    annotation = {"bbox": [1, 2, 30, 40], "category_id": 1, "score": 0.75}
    write_coco(tmp_path / "round.json", [record | {"annotations": [annotation]}], ["bus", "car"])
    dataset = read_coco_detections(tmp_path / "round.json")
    [sample] = dataset.samples
    assert dataset.category_ids == {"bus": 1, "car": 2}
    assert (sample.image_id, sample.size, sample.extras["window"]) == (7, (50, 60), [0, 0, 60, 50])
    assert [(box.name, box.xyxy, box.extras["score"]) for box in sample.boxes] == [("car", (1, 2, 30, 40), 0.75)]


@pytest.mark.parametrize("content", [3, {}, [{}], [DETECTION | {"bbox": [1]}], [DETECTION | {"score": "high"}]])
def test_malformed_detections_raise(tmp_path, content):
    with pytest.raises(DGODError, match=r"detections\.json is neither a COCO dataset"):
        read_content(tmp_path, content)
