import numpy as np
import pytest
from detectron2.evaluation.pascal_voc_evaluation import voc_eval

from dgod_d2.evaluation.matching import DetectionMatcher
from dgod_d2.evaluation.metrics import compute_average_precisions, compute_operating_point
from dgod_d2.inference.detection_arrays import DetectionArrays
from support.scoring import CLASS_NAMES, generate_problem, run_pycocotools


@pytest.mark.parametrize("seed", range(8))
def test_coco_scores_equal_pycocotools(seed):
    problem = generate_problem(seed, tied=seed % 2)
    scores = compute_average_precisions(DetectionMatcher(*problem, range(4)), "coco", CLASS_NAMES)
    scorer = run_pycocotools(*problem)
    for key, expected in zip(("AP", "AP50", "AP75", "APs", "APm", "APl"), scorer.stats, strict=False):
        assert scores.get(key, -100) == pytest.approx(100 * expected, abs=1e-9)
    assert scores["AP50-b"] == pytest.approx(100 * scorer.eval["precision"][0, :, 1, 0, -1].mean())
    assert "AP50-absent" not in scores


def write_voc(directory, records, per_image):
    (directory / "images.txt").write_text("\n".join(map(str, range(len(records)))))
    for image, record in enumerate(records):
        objects = "".join(
            f"<object><name>{CLASS_NAMES[item['category_id']]}</name><pose/><truncated>0</truncated>"
            f"<difficult>{item['iscrowd']}</difficult><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            for item in record["annotations"]
            for x0, y0, x1, y1 in [item["bbox"]]
        )
        (directory / f"{image}.xml").write_text(f"<annotation>{objects}</annotation>")
    for index, name in enumerate(CLASS_NAMES):
        lines = [
            f"{image} {score} {x0 + 1} {y0 + 1} {x1} {y1}"
            for image, arrays in enumerate(per_image)
            for (x0, y0, x1, y1), score, label in zip(*arrays, strict=True)
            if label == index
        ]
        (directory / f"{name}.txt").write_text("\n".join(lines))
    return [str(directory / name) for name in ("{}.txt", "{}.xml", "images.txt")]


@pytest.mark.parametrize("definition", ["voc07", "voc12"])
@pytest.mark.parametrize("seed", range(4))
def test_voc_scores_equal_detectron2(tmp_path, seed, definition):
    problem = generate_problem(seed, tied=False)
    scores = compute_average_precisions(DetectionMatcher(*problem, range(4)), definition, CLASS_NAMES)
    paths = write_voc(tmp_path, *problem)
    expected = 100 * np.array(
        [
            [voc_eval(*paths, name, iou / 100, definition == "voc07")[2] for name in CLASS_NAMES[:3]]
            for iou in range(50, 100, 5)
        ]
    )
    assert [scores[key] for key in ("AP", "AP50", "AP75", "AP50-c")] == pytest.approx(
        [expected.mean(), expected[0].mean(), expected[5].mean(), expected[0, 2]]
    )


def build_image_matcher(ground_truth, detections, classes=(0,)):
    annotations = [{"bbox": box, "category_id": 0, "iscrowd": crowd} for box, crowd in ground_truth]
    rows = np.array(detections, float).reshape(-1, 6)
    arrays = DetectionArrays(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))
    return DetectionMatcher([{"annotations": annotations}], [arrays], classes)


def test_precision_recall_and_f1_on_a_worked_example():
    ground_truth = [([0, 0, 10, 10], 0), ([20, 0, 30, 10], 0), ([40, 0, 50, 10], 0), ([0, 50, 90, 90], 1)]
    detections = [
        [0, 0, 10, 10, 0.9, 0],  # a true positive
        [0, 0, 10, 9, 0.8, 0],  # its duplicate
        [20, 0, 30, 10, 0.4, 0],  # under the score threshold
        [40, 0, 44, 10, 0.9, 0],  # IoU 0.4
        [70, 0, 80, 10, 0.5, 0],  # on the background
        [5, 55, 15, 65, 0.9, 0],  # in the ignore region
        [70, 20, 80, 30, 0.9, 1],  # of a class that the dataset does not label
    ]
    assert compute_operating_point(build_image_matcher(ground_truth, detections), 0.5, 0.5) == pytest.approx(
        {"precision": 25, "recall": 100 / 3, "F1": 200 / 7, "false_alarms_per_image": 3}
    )
    assert compute_operating_point(build_image_matcher(ground_truth, detections), 0.3, 0.4)["recall"] == 100


@pytest.mark.parametrize("definition", ["coco", "voc07", "voc12"])
def test_no_detections_score_zero_and_no_ground_truth_give_only_false_alarms(definition):
    missed = build_image_matcher([([0, 0, 9, 9], 0)], [])
    assert set(compute_average_precisions(missed, definition, CLASS_NAMES).values()) == {0}
    assert set(compute_operating_point(missed, 0.5, 0.5).values()) == {0}
    empty = build_image_matcher([], [[0, 0, 9, 9, 0.9, 0]])
    assert compute_average_precisions(empty, definition, CLASS_NAMES) == {}
    assert compute_operating_point(empty, 0.5, 0.5) == {"false_alarms_per_image": 1}


def test_a_scene_with_hundreds_of_ships_is_scored_in_full():
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(300)]
    scene = build_image_matcher([(box, 0) for box in boxes], [[*box, 0.9, 0] for box in boxes])
    assert compute_average_precisions(scene, "coco", CLASS_NAMES)["AP"] == pytest.approx(100)
