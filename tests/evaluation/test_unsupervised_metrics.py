import numpy as np
import pytest
import torch
from PIL import Image

from dgod_d2 import load_config
from dgod_d2.evaluation.matching import DetectionMatcher
from dgod_d2.evaluation.metrics import compute_precision_recall
from dgod_d2.evaluation.unsupervised_metrics import UnsupervisedMetrics, compute_agreement
from dgod_d2.inference.detection_arrays import DetectionArrays
from dgod_d2.methods.progressive.cfar import GaussianCFAR

A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]


def create_detections(*boxes, classes=None):
    scores = np.linspace(0.9, 0.6, len(boxes), dtype=np.float32)
    return DetectionArrays(
        np.array(boxes, np.float32).reshape(-1, 4), scores, np.array(classes or [0] * len(boxes), int)
    )


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([create_detections(A, B)], [create_detections(B, A)], 100),
        ([create_detections(A, B, C)], [create_detections(A)], 50),
        ([create_detections(A)], [create_detections(A, A, A)], 50),
        ([create_detections(A)], [create_detections(A, classes=[1])], 0),
        ([create_detections(A)], [create_detections([6, 0, 16, 10])], 0),
        ([create_detections(A), create_detections()], [create_detections(), create_detections(A)], 0),
        ([create_detections()], [create_detections()], None),
        ([], [], None),
    ],
)
def test_agreement_on_worked_examples(first, second, expected):
    assert compute_agreement(first, second, 0.5) == compute_agreement(second, first, 0.5) == expected


def test_precision_and_recall_on_a_worked_example():
    boxes = [(A, 0, 0), (B, 0, 0), (C, 0, 1), (A, 1, 0)]
    record = {"annotations": [dict(zip(("bbox", "category_id", "iscrowd"), box, strict=True)) for box in boxes]}
    # By score: a true positive, a detection in a crowd, a duplicate, a wrong class, a true positive.
    matcher = DetectionMatcher([record], [create_detections(A, C, A, B, B, classes=[0, 0, 0, 1, 0])], [0, 1])
    np.testing.assert_allclose(compute_precision_recall(matcher, 0.5, [0]), [[50, 100], [100, 200 / 3]])
    np.testing.assert_allclose(compute_precision_recall(matcher, 0.5, [0, 1]), [[100 / 3, 200 / 3], [100, 50]])
    assert compute_precision_recall(matcher, 0.5, [1]).shape == (2, 0)


class LeftHalfDetector(GaussianCFAR):
    def forward(self, inputs):
        for item in inputs:
            item["image"][..., item["image"].shape[-1] // 2 :] = 0
        return super().forward(inputs)


@pytest.fixture
def ship_records(tmp_path):
    """An image with two ships in its left half, and an empty image of another size."""
    records = []
    for index, width in enumerate((150, 120)):
        pixels = np.zeros((100, width), np.uint8)
        pixels[10:20, 10:30] = pixels[70:80, 40:50] = 0 if index else 255
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        records.append({"file_name": str(tmp_path / f"{index}.png"), "image_id": 0, "height": 100, "width": width})
    return records


def build_metrics(detector, records):
    cfg = load_config(None, ["INPUT.MIN_SIZE_TEST", 200, "MODEL.DEVICE", "cpu", "DGOD.CFAR.GUARD_SIZE", 61])
    cfg.DGOD.CFAR.CLUTTER_SIZE = 71
    return UnsupervisedMetrics(cfg, detector(cfg), records)


def test_a_symmetric_detector_agrees_with_its_flip(ship_records):
    metrics = build_metrics(GaussianCFAR, ship_records)
    values = metrics.compute_metrics()
    assert (values["detections_per_image"], values["images_with_detections"]) == (1, 50)
    assert (values["flip_agreement"], metrics.count_flip_mismatches()) == (100, [0, 0])
    torch.testing.assert_close(
        *(np.sort(view[0].boxes, 0) for view in (metrics.detections, metrics.flipped_detections))
    )


def test_an_asymmetric_detector_disagrees_with_its_flip(ship_records):
    metrics = build_metrics(LeftHalfDetector, ship_records)
    assert (metrics.compute_metrics()["flip_agreement"], metrics.count_flip_mismatches()) == (0, [2, 0])


def test_agreement_is_undefined_without_detections(ship_records):
    assert build_metrics(GaussianCFAR, ship_records[1:]).compute_metrics() == {
        "detections_per_image": 0,
        "images_with_detections": 0,
    }
