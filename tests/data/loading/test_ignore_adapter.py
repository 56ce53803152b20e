"""Crowd boxes are ignore regions with a user's mapper too."""

import copy
import pickle

import pytest
import torch
from detectron2.data import DatasetMapper, MetadataCatalog
from PIL import Image
from pycocotools import mask as mask_utils

from dgod_d2 import DGODError, build_train_loader, setup_datasets
from dgod_d2.data.loading.mapper import TrainMapper
from dgod_d2.files import write_json
from support.tiny import QUICK_RUN, build_model_config

POLYGONS = [[2.0, 2.0, 14.0, 2.0, 14.0, 14.0]]
RLE = {"size": [32, 48], "counts": mask_utils.frPyObjects(POLYGONS, 32, 48)[0]["counts"].decode()}
OBJECT = {"bbox": [2, 2, 12, 12], "segmentation": POLYGONS, "keypoints": [4, 4, 2, 9, 4, 2]}
CROWD = {"bbox": [20, 8, 16, 20], "iscrowd": 1, "segmentation": RLE}


def build_config(directory, overrides=None, segmentation=POLYGONS):
    box = OBJECT | {"segmentation": segmentation}
    images, annotations = [], []
    for index, boxes in enumerate([[CROWD, box, CROWD], [CROWD], [box], []]):
        Image.new("RGB", (48, 32), (index, 9, 9)).save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "height": 32, "width": 48})
        annotations += [item | {"image_id": index, "category_id": 1} for item in boxes]
    path = directory / "train.json"
    write_json(path, {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "ship"}]})
    MetadataCatalog.get(str(path)).set(keypoint_names=["left", "right"], keypoint_flip_map=[("left", "right")])
    cfg = build_model_config("small/source.yaml", QUICK_RUN | {"DATASETS.TRAIN": path} | (overrides or {}))
    setup_datasets(cfg)
    return cfg


def assert_equals_default_loader(cfg, loader):
    batch, expected_batch = next(iter(loader)), next(iter(build_train_loader(cfg)))
    assert sum("ignore_boxes" in sample for sample in batch) == 2
    for sample, expected in zip(batch, expected_batch, strict=True):
        assert torch.equal(sample.get("ignore_boxes", torch.empty(0)), expected.get("ignore_boxes", torch.empty(0)))
        assert torch.equal(sample["instances"].gt_boxes.tensor, expected["instances"].gt_boxes.tensor)
        assert torch.equal(sample["instances"].gt_classes, expected["instances"].gt_classes)
        assert sample["instances"].get_fields().keys() >= expected["instances"].get_fields().keys()


@pytest.mark.parametrize(
    ("overrides", "segmentation"),
    [
        ({}, POLYGONS),
        ({"MODEL.MASK_ON": True}, POLYGONS),
        ({"MODEL.MASK_ON": True, "INPUT.MASK_FORMAT": "bitmask"}, RLE),
        ({"MODEL.KEYPOINT_ON": True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 2}, POLYGONS),
    ],
)
def test_stock_mapper_gives_the_default_ignore_boxes(tmp_path, overrides, segmentation):
    cfg = build_config(tmp_path, overrides, segmentation)
    loader = build_train_loader(cfg, mapper=DatasetMapper(cfg))
    loader.mapper = pickle.loads(pickle.dumps(loader.mapper))  # as in a worker
    assert_equals_default_loader(cfg, loader)


def test_mapper_that_adds_ignore_boxes_gets_no_sentinel(tmp_path):
    def map_record(record):
        assert all(box["category_id"] == 0 for box in record["annotations"])
        return TrainMapper(cfg)(record)

    cfg = build_config(tmp_path)
    assert_equals_default_loader(cfg, build_train_loader(cfg, mapper=map_record))


@pytest.mark.parametrize("map_class", [lambda index: 0, [0].__getitem__])
def test_mapper_that_loses_the_sentinel_class_is_refused(tmp_path, map_class):
    def map_record(record):
        record = copy.deepcopy(record)
        for box in record["annotations"]:
            box["category_id"] = map_class(box["category_id"])
        return DatasetMapper(cfg)(record)

    cfg = build_config(tmp_path)
    with pytest.raises(DGODError, match=r"set DGOD\.IGNORE_CROWD False"):
        build_train_loader(cfg, mapper=map_record)
    cfg.DGOD.IGNORE_CROWD = False
    assert not any("ignore_boxes" in sample for sample in next(iter(build_train_loader(cfg, mapper=map_record))))
