"""Images and tiles without boxes are trained on, and every dropped image is counted in the log."""

import json
import logging
from pathlib import Path

import pytest
import torch
from detectron2.utils.events import EventStorage
from PIL import Image

from dgod_d2 import DGODError, build_train_loader, load_config, model_zoo, setup_datasets
from dgod_d2.engine import build_loader as build_loader_module
from support.tiny import QUICK_RUN, build_model_config, build_trainable_model

BOX = {"bbox": [2, 2, 12, 12], "category_id": 1, "iscrowd": 0, "segmentation": [[2, 2, 14, 2, 14, 14]]}
ANNOTATIONS = {"object": [BOX], "empty": [], "crowd": [BOX | {"iscrowd": 1}], "other": [BOX | {"category_id": 2}]}


def build_loader(directory, overrides, annotations=ANNOTATIONS, size=64, recipe="small/source.yaml"):
    images, boxes = [], []
    for index, (name, image_boxes) in enumerate(annotations.items()):
        Image.new("RGB", (size, size), (index, 9, 9)).save(directory / f"{name}.png")
        images.append({"id": index, "file_name": f"{name}.png", "height": size, "width": size})
        boxes += [box | {"image_id": index, "id": index + 1} for box in image_boxes]
    categories = [{"id": 1, "name": "ship"}, {"id": 2, "name": "buoy"}]
    path = directory / "train.json"
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    cfg = build_model_config(recipe, QUICK_RUN | {"DATASETS.TRAIN": path, "DGOD.DATA.CLASSES": "ship"} | overrides)
    setup_datasets(cfg)
    return cfg, build_train_loader(cfg)


@pytest.mark.parametrize(
    ("overrides", "expected", "message"),
    [
        ({}, {"object", "empty", "crowd", "other"}, None),
        ({"DATALOADER.FILTER_EMPTY_ANNOTATIONS": True}, {"object"}, "dropped 3 of 4 images"),
        ({"DGOD.IGNORE_CROWD": False}, {"object", "empty", "other"}, "dropped 1 of 4 images"),
        ({"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}, {"object", "empty", "other"}, "dropped 1 of 4 images"),
    ],
)
def test_images_are_loaded_or_logged_as_dropped(tmp_path, caplog, monkeypatch, overrides, expected, message):
    monkeypatch.setattr(build_loader_module, "logger", logging.getLogger("test_background_images"))
    _, loader = build_loader(tmp_path, overrides)
    assert {Path(sample["file_name"]).stem for sample in next(iter(loader))} == expected
    assert message in caplog.text if message else "dropped" not in caplog.text


def test_all_background_tiles_are_loaded_and_are_half_of_an_epoch(tmp_path):
    _, loader = build_loader(tmp_path, {"DGOD.SCENES.TILE_SIZE": 32}, {"object": [BOX], "empty": []}, size=128)
    tiles = loader.streams.source
    assert len({tile["image_id"] for tile in tiles}) == 2 * 5 * 5
    assert sum(bool(tile["annotations"]) for tile in tiles) == len(tiles) / 2


def test_a_training_set_without_objects_is_refused(tmp_path):
    with pytest.raises(DGODError, match="no image with a box"):
        build_loader(tmp_path, {}, {name: ANNOTATIONS[name] for name in ("empty", "crowd")})


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("small/source.yaml", {"MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.CONV_DIM": 8}),
        ("small/source_fcos.yaml", {}),
        ("small/source_yolo.yaml", {"DGOD.YOLO.FIT_ANCHORS": False}),
    ],
)
def test_batches_with_background_images_give_finite_gradients(tmp_path, recipe, overrides):
    cfg, loader = build_loader(tmp_path, overrides, recipe=recipe)
    model, batch = build_trainable_model(cfg), next(iter(loader))
    for samples in (batch, [sample for sample in batch if not len(sample["instances"])]):
        model.zero_grad()
        with EventStorage():
            sum(model(samples).values()).backward()
        gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
        assert all(gradient is not None for gradient in gradients)  # DDP waits for every gradient
        assert 0 < torch.nn.utils.get_total_norm(gradients) < torch.inf


@pytest.mark.parametrize(
    ("recipe", "is_benchmark"),
    [
        *((name, False) for name in ("small/progressive", "best/foggy", "base/vgg16", "secot/ablations/all")),
        *((name, True) for name in ("csda/kitti_fcos", "msda/foggy_yolo", "secot/art_r101", "secot/weather_swin_t")),
        ("progressive/vgg16_air_sarship", True),
    ],
)
def test_only_the_papers_configs_keep_the_benchmark_protocol(recipe, is_benchmark):
    cfg = model_zoo.get_config(f"{recipe}.yaml")
    assert (is_benchmark, not is_benchmark) == (cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS, cfg.DGOD.IGNORE_CROWD)


def test_a_users_config_keeps_background_images_unless_it_sets_the_filter(tmp_path):
    (tmp_path / "config.yaml").write_text("DATALOADER: {FILTER_EMPTY_ANNOTATIONS: true}")
    assert load_config(tmp_path / "config.yaml").DATALOADER.FILTER_EMPTY_ANNOTATIONS
    assert not load_config().DATALOADER.FILTER_EMPTY_ANNOTATIONS
