"""The training mapper's `ignore_boxes` cover the pixels of every annotation that is not trained as an object."""

import json

import numpy as np
import pytest
from PIL import Image

from dgod_d2 import setup_datasets
from dgod_d2.data.catalog import labelled_records
from dgod_d2.data.imaging.tiles import tile_records
from dgod_d2.data.loading.mapper import TrainMapper
from dgod_d2.data.loading.seeding import seed_generators
from dgod_d2.methods.progressive.transition import make_transition_domain
from support.tiny import build_model_config

OBJECT_BOX, CROWD_BOX = [20, 20, 86, 60], [110, 70, 190, 110]
UNCHANGED_GEOMETRY = {"INPUT.MIN_SIZE_TRAIN": (0,), "INPUT.RANDOM_FLIP": "none"}


@pytest.fixture
def record(tmp_path):
    """The object fills the red channel, and the crowd the green one."""
    image = np.zeros((120, 200, 3), np.uint8)
    annotations = []
    for iscrowd, (x0, y0, x1, y1) in enumerate([OBJECT_BOX, CROWD_BOX]):
        image[y0:y1, x0:x1, iscrowd] = 255
        box = [float(value) for value in (x0, y0, x1, y1)]
        annotations.append({"bbox": box, "bbox_mode": 0, "category_id": 0, "iscrowd": iscrowd})
    path = tmp_path / "image.png"
    Image.fromarray(image).save(path)
    return {"file_name": str(path), "image_id": 0, "height": 120, "width": 200, "annotations": annotations}


def rasterize_boxes(boxes, shape, margin):
    mask = np.zeros(shape, bool)
    for box in boxes:
        x0, y0, x1, y1 = (box.numpy() + np.array([-1, -1, 1, 1]) * margin).round().astype(int).clip(0)
        mask[y0:y1, x0:x1] = True
    return mask


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"INPUT.CROP.ENABLED": True, "INPUT.CROP.SIZE": [0.4, 0.4]},
        {"DGOD.ZOOM.ENABLED": True, "DGOD.ZOOM.WINDOW": 0.4, "DGOD.ZOOM.ON_OBJECT_PROB": 0.0},
        {"DGOD.ZOOM.ENABLED": True, "INPUT.CROP.ENABLED": True, "INPUT.CROP.SIZE": [0.6, 0.6]},
        {"DGOD.SCENES.TILE_SIZE": 96},
    ],
    ids=["resize and flip", "crop", "zoom", "crop and zoom", "tiles"],
)
def test_every_annotated_pixel_is_in_an_object_or_an_ignore_box(record, overrides):
    cfg = build_model_config("small/source.yaml", {"INPUT.MIN_SIZE_TRAIN": (90,), "INPUT.FORMAT": "RGB"} | overrides)
    mapper, records, region_count = TrainMapper(cfg), tile_records(cfg, [record], target=False), 0
    for seed in range(30):
        with seed_generators(seed):
            sample = mapper(records[seed % len(records)])
        pixels, regions = sample["image"].numpy() > 127, list(sample.get("ignore_boxes", ()))
        shape, region_count = pixels.shape[1:], region_count + len(regions)
        assert rasterize_boxes([*regions, *sample["instances"].gt_boxes], shape, 1)[pixels[0]].all()
        assert rasterize_boxes(regions, shape, 1)[pixels[1]].all()
        assert pixels.any(0)[rasterize_boxes(regions, shape, -1)].all()
    assert region_count > 5


def test_a_region_that_is_repeated_for_each_class_is_one_box(record):
    record["annotations"].append(record["annotations"][1] | {"category_id": 1})
    sample = TrainMapper(build_model_config("small/source.yaml", UNCHANGED_GEOMETRY))(record)
    assert sample["ignore_boxes"].tolist() == [CROWD_BOX]
    assert sample["instances"].gt_boxes.tensor.tolist() == [OBJECT_BOX]


def test_an_object_that_is_dropped_for_its_empty_mask_is_ignored(record):
    record["annotations"][0]["segmentation"] = []
    sample = TrainMapper(build_model_config("small/source.yaml", UNCHANGED_GEOMETRY | {"MODEL.MASK_ON": True}))(record)
    assert sample["ignore_boxes"].tolist() == [OBJECT_BOX, CROWD_BOX] and len(sample["instances"]) == 0


def test_ignore_crowd_false_drops_crowds(record):
    sample = TrainMapper(build_model_config("small/source.yaml", {"DGOD.IGNORE_CROWD": False}))(record)
    assert "ignore_boxes" not in sample and len(sample["instances"]) == 1


def test_the_transition_domain_keeps_ignore_regions(record, tmp_path):
    annotations = [
        {"id": iscrowd + 1, "image_id": 0, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": iscrowd}
        for iscrowd, (x0, y0, x1, y1) in enumerate([OBJECT_BOX, CROWD_BOX])
    ]
    images = [{"id": 0, "file_name": "image.png", "height": 120, "width": 200}]
    source_path, background_directory = tmp_path / "source.json", tmp_path / "backgrounds"
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "ship"}]}
    source_path.write_text(json.dumps(content))
    background_directory.mkdir()
    Image.new("RGB", (200, 120)).save(background_directory / "background.png")
    overrides = {
        "DATASETS.TRAIN": source_path,
        "DATASETS.UNLABELED": (),
        "DATASETS.TEST": (),
        "DGOD.OSGAN.ENABLED": False,
        "DGOD.COMPOSITES.SEA": background_directory,
        "INPUT.FORMAT": "RGB",
        "OUTPUT_DIR": tmp_path / "output",
    }
    cfg = build_model_config("small/source.yaml", UNCHANGED_GEOMETRY | overrides)
    setup_datasets(cfg)
    translated, composite = map(TrainMapper(cfg), labelled_records(cfg, str(make_transition_domain(cfg, seed=0))))
    assert translated["ignore_boxes"].tolist() == [CROWD_BOX]
    assert len(composite["instances"]) == 1 and not composite["image"][1].any()  # a crowd is never pasted
