"""Default limits drop no object, explicit limits hold, and detections within a limit never change."""

import logging
import math

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

from dgod_d2 import Predictor
from dgod_d2.cli.main import main
from dgod_d2.data.imaging.images import Scene
from dgod_d2.inference.detect import detect_objects
from dgod_d2.inference.export import export_run
from dgod_d2.inference.limits import DetectionLimits
from support.saved_runs import assert_same_boxes, convert_to_arrays, make_random_image, save_run
from support.tiny import QUICK_RUN, build_model_config

FIXED_LIMITS = {"DGOD.TEST.RAISE_DETECTION_LIMIT": False, "DGOD.TEST.RAISE_CANDIDATE_LIMIT": False}
FULL_SIZE = {"INPUT.MIN_SIZE_TEST": 0, "DGOD.FAST.BF16": False}


def create_config(name, overrides):
    return build_model_config(name, QUICK_RUN | FULL_SIZE | overrides)


def detect_image(cfg, model, size):
    record = {
        "file_name": "",
        "image_id": 0,
        "height": size,
        "width": size,
        "scene": Scene(make_random_image(size, size)),
    }
    return next(detect_objects(cfg, model, [record]))[1]


def convert_to_rows(instances):
    return set(map(tuple, np.column_stack(convert_to_arrays(instances)).tolist()))


@torch.no_grad()
def build_grid_detector(overrides, score=0.9):
    """An FCOS that gives every location a box of class 0 that overlaps no other, with about this `score`."""
    cfg = create_config("small/source_fcos.yaml", overrides)
    model = build_model(cfg)
    model.head.class_logits.weight.mul_(0.1)
    model.head.class_logits.bias.copy_(torch.tensor([math.log(score**2 / (1 - score**2)), -20, -20]))
    model.head.box_outputs.weight.zero_()
    model.head.box_outputs.bias.copy_(torch.tensor([-1, -1, -1, -1, 20]))
    return cfg, model


@pytest.mark.parametrize("size", [96, 384])
def test_every_object_is_detected_and_the_first_100_are_unchanged(size):
    cfg, model = build_grid_detector({})
    expected_count = sum(math.ceil(size / stride) ** 2 for stride in model.head.strides)
    initial_options = dict(model.selection)
    instances = detect_image(cfg, model, size)
    assert len(instances) == len(convert_to_rows(instances)) == expected_count > {96: 144, 384: 2000}[size]
    assert (instances.scores.diff() <= 0).all() and model.selection == initial_options
    truncated = detect_image(create_config("small/source_fcos.yaml", FIXED_LIMITS), model, size)
    assert len(truncated) == 100 and convert_to_rows(truncated) < convert_to_rows(instances)


def test_low_scores_stay_truncated_and_run_once_unless_the_score_threshold_includes_them():
    cfg, model = build_grid_detector({"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.001}, score=0.1)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))
    assert (len(detect_image(cfg, model, 96)), len(calls)) == (100, 1)
    cfg.DGOD.TEST.SCORE_THRESH = 0.0
    assert len(detect_image(cfg, model, 96)) > 144


@pytest.mark.parametrize("limit", [7, 120, 1500])
def test_an_explicit_limit_holds(limit):
    assert len(detect_image(*build_grid_detector({"TEST.DETECTIONS_PER_IMAGE": limit}), 384)) == limit


def test_a_fixed_limit_that_drops_objects_is_logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dgod_d2"), "propagate", True)
    detect_image(*build_grid_detector({"TEST.DETECTIONS_PER_IMAGE": 120}), 96)
    assert "TEST.DETECTIONS_PER_IMAGE is fixed at 120" in caplog.text


@pytest.mark.parametrize("meta_architecture", ["DomainRCNN", "GeneralizedRCNN"])
def test_proposal_limits_are_raised(meta_architecture):
    overrides = {
        "MODEL.META_ARCHITECTURE": meta_architecture,
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 50,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 50,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[4]],
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[1.0]],
    }
    cfg = create_config("small/source.yaml", overrides)
    model = build_model(cfg)
    model.roi_heads.box_predictor.cls_score.bias.data[0] = 5
    truncated = detect_image(create_config("small/source.yaml", overrides | FIXED_LIMITS), model, 96)
    instances = detect_image(cfg, model, 96)
    assert len(truncated) <= 50 and len(instances) >= 144 and convert_to_rows(truncated) < convert_to_rows(instances)
    assert model.proposal_generator.post_nms_topk[False] == 50


def test_the_static_limit_is_the_candidate_count_unless_the_limit_is_fixed():
    assert DetectionLimits(*build_grid_detector({})).get_static_detection_limit() == 1000
    assert DetectionLimits(*build_grid_detector({"TEST.DETECTIONS_PER_IMAGE": 30})).get_static_detection_limit() == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected_limit"),
    [([], 300), (["TEST.DETECTIONS_PER_IMAGE", "100"], 100), (["TEST.DETECTIONS_PER_IMAGE", "30"], 30)],
)
def test_the_detectron2_export_has_the_candidate_limit_unless_overridden(overrides, expected_limit, tmp_path):
    run_overrides = {"DGOD.TIMM.NAME": "resnet18", "MODEL.RPN.POST_NMS_TOPK_TEST": 300}
    export_run(save_run(tmp_path / "run", "small/source.yaml", run_overrides), "detectron2", tmp_path, overrides)
    stock_cfg = get_cfg()
    stock_cfg.merge_from_file(str(tmp_path / "config.yaml"))
    assert expected_limit == stock_cfg.TEST.DETECTIONS_PER_IMAGE


@pytest.mark.slow
def test_a_limit_given_to_the_export_command_is_fixed_in_the_bundle(tmp_path):
    run = save_run(tmp_path / "run", "small/source.yaml")
    for name, key, expected in (
        ("detections", "TEST.DETECTIONS_PER_IMAGE", (False, True)),
        ("candidates", "MODEL.RPN.POST_NMS_TOPK_TEST", (True, False)),
    ):
        main(["export", str(run), "--output", str(tmp_path / name), "--set", key, "100"])
        test_cfg = Predictor(tmp_path / name).cfg.DGOD.TEST
        assert expected == (test_cfg.RAISE_DETECTION_LIMIT, test_cfg.RAISE_CANDIDATE_LIMIT)


@pytest.mark.slow
def test_a_run_its_bundle_and_its_onnx_graph_exceed_100_unless_overridden(tmp_path):
    overrides = {"MODEL.RPN.POST_NMS_TOPK_TEST": 2000, "DGOD.TEST.SCORE_THRESH": 0.1, "INPUT.MIN_SIZE_TEST": 0}
    run = save_run(tmp_path / "run", "small/source.yaml", overrides | {"MODEL.ROI_HEADS.NMS_THRESH_TEST": 0.8})
    image = make_random_image(96, 96)
    expected = Predictor(run)(image)
    assert len(expected) > 100 >= len(Predictor(run, ["TEST.DETECTIONS_PER_IMAGE", "100"])(image))
    export_run(run, "bundle", tmp_path / "bundle")
    assert convert_to_rows(Predictor(tmp_path / "bundle")(image)) == convert_to_rows(expected)
    (graph_path,) = export_run(run, "onnx", tmp_path / "onnx")
    assert_same_boxes(onnxruntime.InferenceSession(graph_path).run(None, {"image": image}), convert_to_arrays(expected))
    (graph_path,) = export_run(run, "onnx", tmp_path / "fixed", ["TEST.DETECTIONS_PER_IMAGE", "100"])
    assert 50 < len(onnxruntime.InferenceSession(graph_path).run(None, {"image": image})[0]) <= 100
