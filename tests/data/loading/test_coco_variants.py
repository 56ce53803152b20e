"""Property: a COCO file that passes inspection is loaded, trained on and scored without an exception."""

import json
import random

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from detectron2.utils.events import EventStorage
from PIL import Image
from pycocotools import mask as mask_utils

from dgod_d2 import DGODError, build_train_loader, setup_datasets
from dgod_d2.data.datasets.inspection import inspect_dataset
from dgod_d2.data.datasets.validation import list_errors
from dgod_d2.data.formats.coco_boxes import parse_segmentation
from dgod_d2.evaluation import check_test_sets, evaluate
from support.tiny import QUICK_RUN, build_model_config, build_trainable_model

MASKS = {"MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.CONV_DIM": 8}
KEYPOINTS = {
    "MODEL.KEYPOINT_ON": True,
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 2,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
}
LOADER_OPTIONS = (
    MASKS,
    KEYPOINTS,
    {"INPUT.MASK_FORMAT": "bitmask"},
    {"INPUT.CROP.ENABLED": True},
    {"DGOD.SCENES.TILE_SIZE": 32},
    {"DGOD.ZOOM.ENABLED": True},
    {"DGOD.IGNORE_CROWD": False},
)
POLYGON = [4, 4, 24, 4, 24, 24, 4, 24]
OBJECT = {"bbox": [4, 4, 20, 20], "segmentation": [POLYGON], "keypoints": [6, 6, 2, 20, 20, 1]}


def encode_mask(pixels, compressed=True):
    if compressed:
        counts = mask_utils.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    else:
        counts = np.diff([0, *np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0)), pixels.size]).tolist()
    return {"size": list(pixels.shape), "counts": counts}


def generate_annotation(rng, height, width):
    x, y = rng.randrange(width), rng.randrange(height)
    box_width, box_height = (rng.choice([0, 0.01, 1, 9, 15.5, 20, 30, 200]) for _ in range(2))
    triangle = [x, y, x + box_width, y, x, y + box_height]
    pixels = np.zeros((height, width), np.uint8)
    pixels[y : y + int(box_height), x : x + int(box_width)] = 1
    polygons = [[triangle], [triangle, [1, 2]], [triangle[:4]], [triangle[:5]], [[]], [[0] * 6], [[1, 1, 2, 2, 3, 3]]]
    polygons += [triangle, [np.reshape(triangle, (3, 2)).tolist()], [list(map(str, triangle))], [[None] * 6]]
    polygons += [[[value + 500 for value in triangle]], [[float("nan")] * 6], [triangle, None]]
    masks = [encode_mask(pixels), encode_mask(pixels, False), encode_mask(pixels * 0), encode_mask(np.ones((3, 5)))]
    masks += [{"size": [height, width], "counts": counts} for counts in ("", [], [1, 2], "zzzz", "PPP9" * 3, None)]
    optional_fields = {
        "segmentation": [*polygons, *masks, *masks[:2] * 3, [], {}, None, 0, "", "mask.png"],
        "keypoints": [[x, y, 2, -5, 900, 1], [0] * 6, [[x, y, 2], [x, y, 1]], [], [x, y], None, 0, [None] * 6],
        "iscrowd": [0, 0, 0, 1, True, False, None, "0"],
        "area": [0, None, 12.5, "7", -1],
        "score": [0, 0.5, None],
        "ignore": [0, 0, 1],
    }
    fields = {key: rng.choice(values) for key, values in optional_fields.items() if rng.random() < 0.8}
    return fields | {"bbox": [x - rng.choice([0, 0, 0, 40]), y, box_width, box_height]}


def write_dataset(directory, sizes, annotations_by_image):
    images, annotations = [], []
    for index, ((height, width), image_annotations) in enumerate(zip(sizes, annotations_by_image, strict=True)):
        Image.new(("RGB", "L", "RGBA", "P")[index], (width, height), 90).save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "height": height, "width": width})
        for position, annotation in enumerate(image_annotations):
            annotations.append(annotation | {"id": position, "image_id": index, "category_id": 7 * (position % 2)})
    categories = [{"id": 7, "name": "ship"}, {"id": 0, "name": "buoy"}, {"id": 9, "name": "absent"}]
    path = directory / "data.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    MetadataCatalog.get(str(path)).set(keypoint_names=["left", "right"], keypoint_flip_map=[("left", "right")])
    return str(path)


def generate_dataset(directory, rng):
    sizes = [(40, 56), *(rng.choice([(64, 33), (31, 70), (48, 48), (2, 40), (40, 1), (1, 1)]) for _ in range(3))]
    annotations = [[generate_annotation(rng, *size) for _ in range(rng.choice([0, 1, 4, 8]))] for size in sizes]
    annotations[0].append(OBJECT)
    path = write_dataset(directory, sizes, annotations)
    assert list_errors(inspect_dataset(path)) == []
    return path


def build_config(path, overrides, recipe="source"):
    datasets = {"DATASETS.TRAIN": path, "DATASETS.TEST": path, "OUTPUT_DIR": f"{path}.out"}
    cfg = build_model_config(f"small/{recipe}.yaml", QUICK_RUN | datasets | overrides)
    setup_datasets(cfg)
    return cfg


@pytest.mark.parametrize("seed", range(40))
def test_inspected_dataset_is_loaded(tmp_path, seed):
    rng = random.Random(seed)
    overrides = {key: value for option in LOADER_OPTIONS if rng.random() < 0.5 for key, value in option.items()}
    cfg = build_config(generate_dataset(tmp_path, rng), overrides)
    check_test_sets(cfg)
    loader = build_train_loader(cfg)
    np.random.seed(seed)
    for record in list(loader.streams.source) * 2:
        instances = loader.mapper(record)["instances"]
        assert instances.gt_boxes.nonempty().all() and instances.gt_boxes.tensor.isfinite().all()
        if len(instances):
            assert instances.has("gt_masks") == cfg.MODEL.MASK_ON
            assert instances.has("gt_keypoints") == cfg.MODEL.KEYPOINT_ON


@pytest.mark.parametrize(
    ("seed", "recipe", "overrides"),
    [
        (0, "source", {"DGOD.ZOOM.ENABLED": True}),
        (1, "source", MASKS | KEYPOINTS),
        (2, "source", MASKS | {"INPUT.MASK_FORMAT": "bitmask", "DGOD.SCENES.TILE_SIZE": 32}),
        (3, "source_fcos", {}),
        (4, "source_yolo", {"DGOD.YOLO.FIT_ANCHORS": False}),
    ],
)
def test_inspected_dataset_is_trained_on_and_scored(tmp_path, seed, recipe, overrides):
    path = generate_dataset(tmp_path, random.Random(seed))
    cfg = build_config(path, overrides | {"TEST.DETECTIONS_PER_IMAGE": 5}, recipe)
    model = build_trainable_model(cfg)
    with EventStorage():
        sum(model(next(iter(build_train_loader(cfg)))).values()).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert 0 < torch.nn.utils.get_total_norm(gradients) < torch.inf
    assert 0 <= evaluate(cfg, model)[path]["bbox"]["AP50"] <= 100


@pytest.mark.parametrize("mask_format", ["polygon", "bitmask"])
def test_polygons_and_rle_give_equal_masks_and_an_object_without_mask_is_ignored(tmp_path, mask_format):
    pixels = np.zeros((64, 64), np.uint8)
    pixels[4:24, 4:24] = 1
    segmentations = [[POLYGON, [1, 2]], POLYGON, encode_mask(pixels), encode_mask(pixels, False)]
    annotations = [OBJECT | {"segmentation": segmentation} for segmentation in segmentations]
    path = write_dataset(tmp_path, [(64, 64)], [[{"bbox": [30, 30, 9, 9], "segmentation": [[1, 2]]}, *annotations]])
    cfg = build_config(path, MASKS | {"INPUT.MASK_FORMAT": mask_format, "INPUT.RANDOM_FLIP": "none"})
    sample = next(iter(build_train_loader(cfg)))[0]
    assert sample["instances"].gt_masks.tensor.tolist() == [pixels.tolist()] * 4
    assert sample["ignore_boxes"].tolist() == [[30, 30, 39, 39]]


def test_keypoint_count_must_match_the_head(tmp_path):
    path = write_dataset(tmp_path, [(64, 64)], [[OBJECT]])
    with pytest.raises(DGODError, match=r"2 keypoints, but MODEL\.ROI_KEYPOINT_HEAD\.NUM_KEYPOINTS is 17"):
        build_train_loader(build_config(path, {"MODEL.KEYPOINT_ON": True}))


def test_every_rle_from_pycocotools_is_valid_at_its_size_only():
    rng = np.random.default_rng(0)
    for density in (0, 0.0001, 0.01, 0.5, 0.99, 1):
        pixels = (rng.random((300, 211)) < density).astype(np.uint8)
        rle = encode_mask(pixels)
        assert parse_segmentation(rle) == parse_segmentation(encode_mask(pixels, False)) == rle
        assert parse_segmentation(rle | {"size": [300, 210]}) is None
