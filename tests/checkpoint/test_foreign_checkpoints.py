import argparse
import collections
import datetime
import json
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog
from detectron2.modeling import build_model
from PIL import Image

from dgod_d2 import DGODError
from dgod_d2.checkpoint.stored_classes import read_stored_classes
from dgod_d2.checkpoint.weight_loading import load_for_inference, load_for_training
from dgod_d2.data.datasets import registry
from support.tiny import build_model_config, have_equal_weights

CLASSIFIER = "roi_heads.box_predictor.cls_score.weight"


@pytest.fixture(scope="module")
def detector():
    cfg = build_model_config(overrides={"DGOD.TIMM.NAME": "test_resnet", "DGOD.DATA.CLASSES": ("a", "b", "c")})
    return cfg, build_model(cfg)


def make_weights(model):
    return {name: (torch.rand(value.shape) * 100).to(value.dtype) for name, value in model.state_dict().items()}


def add_prefix(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


LAYOUTS = {
    "bare_with_metadata": lambda expected, other: expected | {"epoch": 3, "best": np.float64(1)},
    "state_dict": lambda expected, other: {"state_dict": add_prefix("model.", expected)},
    "compiled_ddp": lambda expected, other: {"model_state_dict": add_prefix("module._orig_mod.", expected)},
    "compiled_backbone": lambda expected, other: {
        "model": {name.replace("backbone.", "backbone._orig_mod."): value for name, value in expected.items()}
    },
    "any_key": lambda expected, other: {"model": "faster_rcnn", "detector": expected},
    "prefixed_ema": lambda expected, other: {"model": other, "ema": add_prefix("model.", expected)},
    "nested_ema": lambda expected, other: {"model": other, "model_ema": {"module": expected, "updates": 5}},
    "ensemble": lambda expected, other: {
        "model": add_prefix("modelTeacher.", expected) | add_prefix("modelStudent.", other)
    },
    "nested_ensemble": lambda expected, other: {"model": {"student": other, "teacher": expected}},
    "teacher_key": lambda expected, other: {"teacher": expected, "student": other},
    "empty_ema": lambda expected, other: {"model": expected, "ema": None, "best_model": other},
    "objects": lambda expected, other: {
        "model": expected,
        "cfg": get_cfg(),
        "args": argparse.Namespace(output=Path("out"), rate=np.float32(0.1)),
        "history": collections.defaultdict(list, loss=collections.deque([np.arange(3), np.array(["a"])])),
        "date": datetime.datetime(2020, 1, 1),
        "rng": np.random.RandomState(0).get_state(),
        "iteration": np.int64(4),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_expected_copy_loads_from_each_layout(detector, tmp_path, layout):
    cfg, model = detector
    for load in (load_for_inference, load_for_training):
        expected = make_weights(model)
        torch.save(LAYOUTS[layout](expected, make_weights(model)), tmp_path / "model_final.pth")
        load(cfg, model, tmp_path)
        assert have_equal_weights(model.state_dict(), expected)


def test_the_student_loads_and_is_logged_during_the_burn_in(detector, tmp_path, caplog, monkeypatch):
    cfg, model = detector[0].clone(), detector[1]
    cfg.SEMISUPNET = type(cfg)({"BURN_UP_STEP": 10})
    student = make_weights(model)
    torch.save(LAYOUTS["ensemble"](make_weights(model), student) | {"iteration": 9}, tmp_path / "model.pth")
    monkeypatch.setattr(logging.getLogger("dgod_d2"), "propagate", True)
    with caplog.at_level(logging.INFO, "dgod_d2"):
        load_for_inference(cfg, model, tmp_path / "model.pth")
    assert have_equal_weights(model.state_dict(), student) and "model.modelStudent" in caplog.text


@pytest.mark.parametrize("keys", [("teacher_1", "teacher_2"), ("first", "second")])
def test_two_equally_preferred_copies_are_refused(detector, tmp_path, keys):
    torch.save({key: make_weights(detector[1]) for key in keys}, tmp_path / "model.pth")
    with pytest.raises(DGODError, match=f"several different copies.*{', '.join(keys)}"):
        load_for_inference(*detector, tmp_path / "model.pth")


def test_a_function_named_by_metadata_is_not_called(detector, tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save({"model": make_weights(detector[1]), "metadata": CreatesFile()}, tmp_path / "model.pth")
    load_for_inference(*detector, tmp_path / "model.pth")
    assert not (tmp_path / "created").exists()


def test_class_outputs_follow_the_names_of_the_dumped_config(detector, tmp_path):
    cfg, model = detector
    stock_cfg, weights = get_cfg(), make_weights(model)
    stock_cfg.DATASETS.TRAIN = ("reordered_classes",)
    (tmp_path / "config.yaml").write_text(stock_cfg.dump())
    torch.save({"model": weights}, path := tmp_path / "model_final.pth")
    MetadataCatalog.get("reordered_classes").thing_classes = ["C", "a", "b"]
    try:
        load_for_training(cfg, model, path)
        with pytest.raises(DGODError, match=r"trained on classes \['c', 'a', 'b'\]"):
            load_for_inference(cfg, model, path)
    finally:
        MetadataCatalog.remove("reordered_classes")
    assert torch.equal(model.state_dict()[CLASSIFIER], weights[CLASSIFIER][[1, 2, 0, 3]])


@pytest.mark.parametrize(("row_count", "expected"), [(81, ("person", "bicycle")), (4, ())])
def test_a_zoo_file_has_the_classes_of_its_training_set(tmp_path, row_count, expected):
    path = tmp_path / "model_final_280758.pkl"
    path.write_bytes(pickle.dumps({"model": {CLASSIFIER: np.zeros((row_count, 2))}}))
    assert read_stored_classes(path)[:2] == expected


@pytest.mark.parametrize(
    ("used_ids", "expected"),
    [([1], {"ship (duplicate 0)": 0, "ship": 1}), ([0], {"ship": 0, "ship (duplicate 1)": 1}), ([0, 1], {"ship": 1})],
)
def test_a_repeated_category_without_annotations_keeps_its_index(tmp_path, used_ids, expected):
    Image.new("RGB", (20, 20)).save(tmp_path / "0.png")
    content = {
        "images": [{"id": 0, "file_name": "0.png", "width": 20, "height": 20}],
        "categories": [{"id": index, "name": "ship"} for index in range(2)],
        "annotations": [{"id": i, "image_id": 0, "category_id": i, "bbox": [1, 1, 9, 9]} for i in used_ids],
    }
    (path := tmp_path / "_annotations.coco.json").write_text(json.dumps(content))
    dataset = registry.load_dataset(str(path))
    assert list(dataset.category_ids.items()) == list(expected.items())
    assert {box.name for box in dataset.samples[0].boxes} == {"ship"}
