"""Zoom augmentation keeps boxes and polygons aligned with their objects."""

import numpy as np
import pytest
from detectron2.structures import polygons_to_bitmask
from PIL import Image

from dgod_d2 import DGODError
from dgod_d2.data.loading.mapper import TrainMapper
from dgod_d2.data.loading.seeding import seed_generators
from support.tiny import build_model_config

ZOOM = {"DGOD.ZOOM.ENABLED": True, "INPUT.MIN_SIZE_TRAIN": (120,), "INPUT.MAX_SIZE_TRAIN": 200}


def write_record(directory, boxes, size=(120, 200)):
    """Each box is filled in the color channel of its class."""
    image = np.zeros((*size, 3), np.uint8)
    for x0, y0, x1, y1, label in boxes:
        image[y0:y1, x0:x1, label] = 255
    Image.fromarray(image).save(directory / "image.png")
    annotations = [{"bbox": box[:4], "bbox_mode": 0, "category_id": box[4]} for box in boxes]
    return {"file_name": str(directory / "image.png"), "height": size[0], "width": size[1], "annotations": annotations}


def map_samples(record, count, overrides=None):
    mapper = TrainMapper(build_model_config("small/source.yaml", ZOOM | (overrides or {})))
    for seed in range(count):
        with seed_generators(seed):
            yield mapper(record)


def test_boxes_match_their_pixels_at_many_scales(tmp_path):
    widths = []
    for sample in map_samples(write_record(tmp_path, [[20, 30, 50, 50, 0], [120, 10, 190, 115, 1]]), 60):
        assert sample["image"].shape == (3, 84, 140)
        for box, label in zip(sample["instances"].gt_boxes.tensor, sample["instances"].gt_classes, strict=True):
            rows, columns = np.nonzero(sample["image"][label].numpy() > 127)
            assert box.tolist() == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)
            widths += [float(box[2] - box[0])] if label == 0 else []
    assert min(widths) < 24
    assert 40 < max(widths) <= 46


def test_polygons_match_their_pixels(tmp_path):
    record = write_record(tmp_path, [[20, 30, 150, 90, 0]])
    record["annotations"][0]["segmentation"] = [[20.0, 30, 150, 30, 150, 90, 20, 90]]
    for sample in map_samples(record, 10, {"MODEL.MASK_ON": True}):
        for polygons in sample["instances"].gt_masks:
            mask = polygons_to_bitmask(polygons, 84, 140)
            assert mask.any() and (mask != (sample["image"][0].numpy() > 127)).mean() < 0.02


def test_a_rare_class_gets_half_the_windows_and_small_fragments_are_dropped(tmp_path):
    common = [[x, 4, x + 8, 12, 0] for x in range(2, 40, 10)]
    overrides = {"DGOD.ZOOM.WINDOW": 0.2, "DGOD.ZOOM.RANGE": (1.0, 1.0), "DGOD.ZOOM.ON_OBJECT_PROB": 1.0}
    instances = [
        sample["instances"]
        for sample in map_samples(write_record(tmp_path, [*common, [180, 100, 188, 108, 1]]), 100, overrides)
    ]
    assert 35 < sum(1 in item.gt_classes for item in instances) < 65
    assert all(item.gt_boxes.area().max() == 64 and item.gt_boxes.area().min() > 16 for item in instances)


@pytest.mark.parametrize("size", [(120, 200), (1, 200), (3, 2)])
def test_an_image_of_any_shape_without_labels_gets_a_window(tmp_path, size):
    record = write_record(tmp_path, [], size)
    assert all(len(sample["instances"]) == 0 for sample in map_samples(record, 5))
    del record["annotations"]
    assert all(sample["image"].numel() and "instances" not in sample for sample in map_samples(record, 5))


@pytest.mark.parametrize(
    ("key", "value"), [("RANGE", (2.0, 1.0)), ("RANGE", (0.0, 1.0)), ("WINDOW", 0.0), ("ON_OBJECT_PROB", 70.0)]
)
def test_an_invalid_value_is_refused_by_key(key, value):
    with pytest.raises(DGODError, match=key):
        TrainMapper(build_model_config("small/source.yaml", ZOOM | {f"DGOD.ZOOM.{key}": value}))
