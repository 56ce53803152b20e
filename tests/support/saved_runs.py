"""Run directories with random weights for every small recipe, and a comparison of their detections."""

import numpy as np
import torch
from detectron2.modeling import build_model

from dgod_d2 import model_zoo
from dgod_d2.checkpoint.serialization import build_checkpoint_metadata
from dgod_d2.config import flatten
from support.tiny import QUICK_RUN, build_model_config, make_random_input

CLASSES = ("crate", "ball", "büchse")
DISENTANGLING = {"DGOD.SECOT.DISENTANGLE": True, "DGOD.SECOT.PROTOTYPES": True}
# No small recipe has a CLIP backbone, a text classifier or a component that inference needs.
WITH_CLIP = "secot/weather_r50.yaml"
# One recipe for each distinct inference network. test_export.py checks that none is missing.
NETWORKS = ["small/source_fcos.yaml", "small/source_rcnn.yaml", "small/source_yolo.yaml", WITH_CLIP]


def save_run(directory, name="small/msda.yaml", overrides=None):
    """Write a finished run of the recipe `name` with random EMA weights, and return `directory`."""
    thresholds = {key: 0.0 for key, _ in flatten(model_zoo.get_config(name)) if key.endswith("SCORE_THRESH_TEST")}
    defaults = {
        "DGOD.DATA.CLASSES": CLASSES,
        "DGOD.FAST.BF16": False,
        "DATASETS.TRAIN": (),
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4,  # the input size of the tiny CLIP's pooling layer
        "MODEL.RETINANET.NUM_CLASSES": len(CLASSES),
    }
    cfg = build_model_config(name, QUICK_RUN | thresholds | defaults | (overrides or {}))
    model = build_model(cfg)
    for parameter in model.parameters() if name == WITH_CLIP else ():
        if parameter.dim() == 4:  # CLIP's initialization makes activations vanish, and SE-COT's modules start as no-ops
            torch.nn.init.kaiming_normal_(parameter)
    weights = widen_score_range(model).state_dict()
    cfg.DATASETS.TRAIN = ("/private/day.json",)  # a dataset that no longer exists
    directory.mkdir()
    (directory / "config.yaml").write_text(cfg.dump())
    zero_weights = {key: torch.zeros_like(value) for key, value in weights.items()}
    torch.save(
        {"model": zero_weights, "ema": weights, "dgod": build_checkpoint_metadata(cfg)}, directory / "model_final.pth"
    )
    return directory


@torch.no_grad()
def widen_score_range(model):
    """Widen the score range: newly initialized heads give nearly equal scores, which rounding would reorder."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and any(layer in name for layer in ("objectness_logits", "cls_score", "class_logits")):
            parameter.mul_(10)
    if norms := [module for module in model.eval().modules() if isinstance(module, torch.nn.BatchNorm2d)]:
        for norm in norms:  # without statistics, the activations of a deep network vanish
            norm.train().momentum = 1.0
        model([make_random_input(128, 128), make_random_input(128, 128)])
    return model


def make_random_image(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), dtype=np.uint8)


def convert_to_arrays(instances):
    return instances.pred_boxes.tensor.numpy(), instances.scores.numpy(), instances.pred_classes.numpy()


def assert_same_boxes(actual, expected):
    """Compare (boxes, scores, classes) in any order. 5% may differ, since near ties decide what NMS keeps."""
    (boxes, scores, classes), (expected_boxes, expected_scores, expected_classes) = actual, expected
    is_match = np.abs(boxes[:, None] - expected_boxes).max(2) < 0.01
    is_match &= (np.abs(scores[:, None] - expected_scores) < 1e-4) & (classes[:, None] == expected_classes)
    assert len(expected_boxes) > 2
    assert is_match.any(0).mean() >= 0.95 and is_match.any(1).mean() >= 0.95
