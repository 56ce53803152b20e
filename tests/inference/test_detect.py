import cv2
import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import detector_postprocess
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from dgod_d2.config import load_config
from dgod_d2.data.imaging.images import Scene
from dgod_d2.data.imaging.tiles import tile_records
from dgod_d2.inference.detect import detect_objects
from dgod_d2.inference.detection_arrays import DetectionArrays
from dgod_d2.inference.tile_merging import merge_tiles


class GrayLevelDetector(nn.Module):
    """Detects each gray level as one object, with a score that depends on the image."""

    def __init__(self):
        super().__init__()
        self.frozen, self.batches = nn.Identity(), []

    def forward(self, inputs):
        assert not self.training and not torch.is_grad_enabled()
        self.batches.append([tuple(item["image"].shape) for item in inputs])
        return [{"instances": self.detect(item["image"][0].numpy(), item)} for item in inputs]

    def detect(self, gray, item):
        levels = np.unique(gray[gray > 0])
        boxes = np.array([Image.fromarray(gray == level).getbbox() for level in levels], np.float32)
        scores = np.random.default_rng(gray.sum()).uniform(0.5, 1, len(levels)).astype(np.float32)
        detections = DetectionArrays(boxes.reshape(-1, 4), scores, np.zeros(len(levels), np.int64))
        return detector_postprocess(detections.to_instances(gray.shape), item["height"], item["width"])


def create_record(pixels, image_id=0):
    height, width = pixels.shape[:2]
    return {"file_name": "", "image_id": image_id, "height": height, "width": width, "scene": Scene(pixels)}


def get_sorted_boxes(instances):
    return sorted(instances.pred_boxes.tensor.tolist())


@pytest.fixture
def untiled_cfg():
    return load_config(None, ["INPUT.MIN_SIZE_TEST", 0, "DGOD.TEST.BATCH_SIZE", 4])


@pytest.fixture(scope="module")
def tiled_cfg():
    return load_config(None, ["INPUT.MIN_SIZE_TEST", 0, "DGOD.SCENES.TILE_SIZE", 100])


@pytest.mark.parametrize("channels", ["BGR", "RGB"])
def test_batched_detections_equal_the_stock_predictors(tmp_path, channels):
    stages = ["res2", "res3", "res4", "res5"]
    options = {
        "MODEL.DEVICE": "cpu",
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.PIXEL_STD": [50.0] * 3,
        "MODEL.RESNETS.OUT_FEATURES": stages,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
        "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
        "MODEL.FPN.IN_FEATURES": stages,
        "MODEL.FPN.OUT_CHANNELS": 8,
        "MODEL.RPN.IN_FEATURES": ["p3"],
        "MODEL.RPN.POST_NMS_TOPK_TEST": 10,
        "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
        "MODEL.ROI_HEADS.IN_FEATURES": ["p3"],
        "MODEL.ROI_HEADS.NUM_CLASSES": 1,
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
        "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
        "INPUT.MIN_SIZE_TEST": 64,
        "INPUT.MAX_SIZE_TEST": 120,
        "INPUT.FORMAT": channels,
    }
    cfg = load_config(None, [item for pair in options.items() for item in pair])
    torch.manual_seed(0)
    stock, rng, records = DefaultPredictor(cfg), np.random.default_rng(0), []
    for index, (height, width) in enumerate([(90, 120), (120, 90), (90, 130), (50, 200), (40, 40)]):
        path = str(tmp_path / f"{index}.png")
        cv2.imwrite(path, rng.integers(0, 255, (height, width, 3), dtype=np.uint8))
        records.append({"file_name": path, "image_id": index, "height": height, "width": width})
    results = list(detect_objects(cfg, stock.model, records))
    assert len(results) == len(records)
    for record, instances in results:
        expected = stock(cv2.imread(record["file_name"]))["instances"]
        assert len(expected) and instances.image_size == expected.image_size
        torch.testing.assert_close(instances.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0)
        torch.testing.assert_close(instances.scores, expected.scores, atol=1e-4, rtol=0)


def test_the_callers_mode_and_gradients_are_untouched_between_results(untiled_cfg):
    model = GrayLevelDetector().train()
    model.frozen.eval()
    next(results := detect_objects(untiled_cfg, model, [create_record(np.ones((8, 8), np.uint8), n) for n in range(9)]))
    assert model.training and not model.frozen.training and torch.is_grad_enabled()
    results.close()


def test_batches_have_one_shape_and_prefetching_is_bounded(untiled_cfg):
    model, started_indices = GrayLevelDetector(), []

    def generate_records():
        for index in range(300):
            started_indices.append(index)
            yield create_record(np.ones((8, 8 if index % 2 else 8 + index), np.uint8), index)

    pending_counts = [
        len(started_indices) - done_count
        for done_count, _ in enumerate(detect_objects(untiled_cfg, model, generate_records()))
    ]
    assert len(pending_counts) == 300 and max(pending_counts) < 50
    assert all(len(set(batch)) == 1 for batch in model.batches) and max(map(len, model.batches)) == 4


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    x=st.integers(0, 330),
    y=st.integers(0, 260),
    dx=st.integers(-200, 200),
    dy=st.integers(-200, 200),
    thickness=st.integers(4, 20),
)
def test_an_object_is_detected_once_even_if_longer_than_a_tile(tiled_cfg, x, y, dx, dy, thickness):
    pixels = cv2.line(np.zeros((260, 330), np.uint8), (x, y), (x + dx, y + dy), 255, thickness)
    ((_, instances),) = detect_objects(tiled_cfg, GrayLevelDetector(), [create_record(pixels)])
    assert get_sorted_boxes(instances) == [list(Image.fromarray(pixels).getbbox())]


@pytest.mark.parametrize("direction", [(16, 16), (0, 90)], ids=["diagonal", "longer than the overlap"])
def test_adjacent_objects_on_a_tile_boundary_stay_separate(tiled_cfg, direction):
    for shift in range(0, 40, 3):
        pixels = np.zeros((175, 175), np.uint8)
        for index in range(4):
            start = np.array([45 + shift + 6 * index, 40 + shift])
            cv2.line(pixels, start, start + direction, 100 + index, 2)
        ((_, instances),) = detect_objects(tiled_cfg, GrayLevelDetector(), [create_record(pixels)])
        expected_boxes = [list(Image.fromarray(pixels == 100 + index).getbbox()) for index in range(4)]
        assert get_sorted_boxes(instances) == expected_boxes


def test_merging_drops_redundant_fragments_and_keeps_classes_apart():
    def create_detections(*rows):
        table = np.array(rows, np.float32)
        return DetectionArrays(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))

    left = create_detections([80, 10, 100, 20, 0.95, 0], [92, 11, 99, 19, 0.6, 0], [80, 40, 90, 50, 0.7, 0])
    right = create_detections([81, 10, 130, 21, 0.9, 0], [80, 40, 90, 50, 0.8, 1])
    merged = merge_tiles(np.array([[0, 0, 100, 100], [75, 0, 175, 100]]), [left, right], (100, 175))
    assert merged.boxes.tolist() == [[81, 10, 130, 21], [80, 40, 90, 50], [80, 40, 90, 50]]
    assert merged.scores.tolist() == pytest.approx([0.95, 0.8, 0.7]) and merged.classes.tolist() == [0, 1, 0]


def test_tile_records_get_detections_in_tile_coordinates(tiled_cfg):
    pixels = np.zeros((100, 175), np.uint8)
    pixels[10:20, 120:150] = 255
    results = detect_objects(
        tiled_cfg, GrayLevelDetector(), tile_records(tiled_cfg, [create_record(pixels)], target=True)
    )
    assert {tile["window"][0]: get_sorted_boxes(detections) for tile, detections in results} == {
        0: [],
        75: [[45, 10, 75, 20]],
    }


def test_tiles_without_data_are_skipped(tiled_cfg):
    pixels = np.full((100, 400), np.nan)
    pixels[:, :50] = 0
    pixels[10:20, 10:30] = 1
    model = GrayLevelDetector()
    ((_, instances),) = detect_objects(tiled_cfg, model, [create_record(pixels)])
    assert get_sorted_boxes(instances) == [[10, 10, 30, 20]] and model.batches == [[(3, 100, 100)]]
