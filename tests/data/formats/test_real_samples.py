"""Unmodified files of the public datasets, which are not part of the repository."""

from pathlib import Path

import numpy as np
import pytest

from dgod_d2.data.datasets.reading import read_dataset
from dgod_d2.data.entry import Entry

SAMPLES = Path(__file__).resolve().parents[4] / "shared/data/formats"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the real samples are absent")


def read_sample(relative_path):
    return read_dataset(Entry.parse(f"{SAMPLES}/{relative_path}"))


@pytest.mark.parametrize(
    ("relative_path", "counts", "size", "name", "first_box"),
    [
        ("hrsc", [1], (818, 1146), "ship", (318, 39, 766, 759)),
        ("ssdd_rotated", [1, 3], (323, 416), "ship", (215, 45, 268, 147)),
        ("bdd100k", [4, 4], (720, 1280), "traffic sign", (1000.699, 281.992, 1041.627, 327.912)),
        ("dawn/voc", [4, 9], (800, 1280), "car", (534, 404, 773, 611)),
        ("dawn/yolo", [4, 9], (800, 1280), "3", (535, 405, 773, 611)),
        ("dota", [64], (557, 712), "small-vehicle", (674, 375, 684, 395)),
        ("diverse_weather", [3], (720, 1280), "car", (733, 413, 895, 578)),
        ("kitti", [7], (375, 1242), "Truck", (599.41, 156.4, 629.75, 189.25)),
    ],
)
def test_sample_has_the_expected_boxes(relative_path, counts, size, name, first_box):
    dataset = read_sample(relative_path)
    first = dataset.samples[0]
    assert not any(problem.fatal for problem in dataset.problems)
    assert [len(sample.boxes) for sample in dataset.samples] == counts
    assert (first.size, first.boxes[0].name) == (size, name)
    assert first.boxes[0].xyxy == pytest.approx(first_box, abs=1e-3)


def test_dawn_voc_and_yolo_boxes_differ_only_by_the_one_based_origin():
    voc, yolo = (
        np.array([box.xyxy for sample in read_sample(f"dawn?format={name}").samples for box in sample.boxes])
        for name in ("voc", "yolo")
    )
    assert yolo - voc == pytest.approx(np.tile([1, 1, 0, 0], (len(voc), 1)))


def test_hrsc_polygon_points_at_the_annotated_bow():
    (box,) = read_sample("hrsc").samples[0].boxes
    corners = np.reshape(box.extras["segmentation"], (4, 2))
    assert corners[[0, 3]].mean(axis=0) == pytest.approx((344, 55), abs=6)
