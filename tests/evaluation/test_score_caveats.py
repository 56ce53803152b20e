"""Limits that bind, and test images in the training data, are recorded beside the score."""

import json
import logging
import shutil

import numpy as np
import pytest
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.modeling import build_model

from dgod_d2.data.datasets.duplicates import find_duplicate_files
from dgod_d2.evaluation import DomainEvaluator, check_test_sets, evaluate
from dgod_d2.evaluation.matching import DetectionMatcher
from dgod_d2.evaluation.metrics import apply_coco_limit, compute_average_precisions
from dgod_d2.evaluation.overlap import count_overlap
from dgod_d2.inference.detection_arrays import DetectionArrays
from support.scoring import CLASS_NAMES, build_cfar_config, generate_problem, run_pycocotools, write_ship_dataset


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dgod_d2"), "propagate", True)
    caplog.set_level(logging.INFO, "dgod_d2")
    return caplog


@pytest.mark.parametrize("seed", range(2))
def test_limited_coco_ap_equals_pycocotools(seed):
    problems = [generate_problem(10 * seed + index, tied=seed) for index in range(3)]
    records = [{"annotations": [box for record in images for box in record["annotations"]]} for images, _ in problems]
    per_image = [DetectionArrays.concatenate(detections * 3) for _, detections in problems]
    limited = list(map(apply_coco_limit, per_image))
    assert all(100 < len(after.scores) < len(before.scores) for before, after in zip(per_image, limited, strict=True))
    scores = compute_average_precisions(DetectionMatcher(records, limited, range(4)), "coco", CLASS_NAMES)
    assert [scores["AP"], scores["AP50"]] == pytest.approx(100 * run_pycocotools(records, per_image).stats[:2])


def score_dense_image(directory, detection_count, *overrides):
    """The scores of `detection_count` exact detections in an image with 144 objects."""
    entry = write_ship_dataset(directory, "dense", 1)
    content = json.loads((directory / "dense.json").read_text())
    corners = 10 * np.indices((12, 12)).reshape(2, -1).T
    content["annotations"] = [
        {"id": index, "image_id": 10, "category_id": 7, "bbox": [*corner, 8, 8]}
        for index, corner in enumerate(corners.tolist())
    ]
    (directory / "dense.json").write_text(json.dumps(content))
    detections = DetectionArrays(np.hstack([corners, corners + 8]), np.linspace(0.9, 0.6, 144), np.zeros(144, int))
    evaluator = DomainEvaluator(build_cfar_config(directory, (entry,), "DGOD.SCENES.TILE_SIZE", 0, *overrides), entry)
    evaluator.process(evaluator.records, [{"instances": detections.to_instances((200, 240))[:detection_count]}])
    return evaluator.evaluate()["bbox"]


def test_coco_ap_counts_100_detections_and_recall_counts_all(tmp_path, log):
    scores = score_dense_image(tmp_path, 144)
    assert scores["AP50"] == pytest.approx(100 * 70 / 101)
    assert [scores[key] for key in ("recall", "AP50_all_detections", "images_over_ap_limit")] == [100, 100, 1]
    assert "images_at_detection_limit" not in scores and "COCO AP counts the best 100" in log.text


@pytest.mark.parametrize("overrides", [("DGOD.TEST.AP_DEFINITION", "voc12"), ("DGOD.SCENES.TILE_SIZE", 64)])
def test_voc_ap_and_tiled_scenes_count_all_detections(tmp_path, overrides):
    scores = score_dense_image(tmp_path, 144, *overrides)
    assert scores["AP50"] == pytest.approx(100) and "images_over_ap_limit" not in scores


def test_detections_that_the_model_truncated_are_recorded(tmp_path, log):
    assert score_dense_image(tmp_path, 100, "DGOD.TEST.AP_DEFINITION", "voc12")["images_at_detection_limit"] == 1
    assert "truncated at TEST.DETECTIONS_PER_IMAGE" in log.text


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_equal_a_comparison_of_all_bytes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    contents = {}
    for index in range(30):
        content = bytearray(rng.choice([20_000, 20_001]))
        content[rng.choice([0, 10_000, -1])] = rng.integers(1, 4)
        (tmp_path / str(index)).write_bytes(content)
        contents[str(tmp_path / str(index))] = content
    files, references = list(contents)[:20], list(contents)[18:]
    duplicates = find_duplicate_files([*files, str(tmp_path / "missing")], references)
    assert set(duplicates) == {file for file in files if contents[file] in map(contents.get, references)}
    assert all(other in references and contents[file] == contents[other] for file, other in duplicates.items())


@pytest.mark.slow
@pytest.mark.parametrize("training_key", ["DATASETS.TRAIN", "DGOD.DATA.LABELED_TARGET"])
def test_overlap_is_logged_before_training_and_recorded_with_the_scores(tmp_path, log, training_key):
    train, test = write_ship_dataset(tmp_path, "day", 2), write_ship_dataset(tmp_path, "night", 4)
    (tmp_path / "unlabeled").mkdir()
    shutil.copy(tmp_path / "night/3.png", tmp_path / "unlabeled/renamed.png")
    cfg = build_cfar_config(tmp_path, (test,), training_key, train, "DATASETS.UNLABELED", tmp_path / "unlabeled")
    check_test_sets(cfg)
    assert "2 test image(s) overlap with labeled training images" in log.text
    log.clear()
    results = evaluate(cfg, build_model(cfg))
    scores = json.loads((tmp_path / "out/results.json").read_text())[test]["bbox"]
    assert (scores["overlap_with_training"], scores["overlap_with_unlabeled"]) == (2, 1)
    assert {type(value) for value in flatten_results_dict(results).values()} == {float}
    assert "1 test image(s) overlap with images in DATASETS.UNLABELED" in log.text.partition("Scores:")[2]


@pytest.mark.slow
def test_overlap_follows_the_weights_and_outlasts_the_training_data(tmp_path):
    train, test = write_ship_dataset(tmp_path, "day", 2), write_ship_dataset(tmp_path, "night", 4)
    training_cfg = build_cfar_config(tmp_path, (test,), "DATASETS.TRAIN", train)
    evaluate(training_cfg, build_model(training_cfg))
    (tmp_path / "out/config.yaml").write_text(training_cfg.dump())
    new_test = write_ship_dataset(tmp_path, "fog", 1)
    cfg = build_cfar_config(tmp_path, (test, new_test))
    assert count_overlap(cfg, test) == {}
    cfg.MODEL.WEIGHTS = str(tmp_path / "out/model_final.pth")
    assert count_overlap(cfg, new_test) == {"overlap_with_training": 1}
    (tmp_path / "day.json").unlink()
    assert count_overlap(cfg, test) == {"overlap_with_training": 2}
