import numpy as np
import pytest
import torch
from detectron2.modeling import build_model

from dgod_d2.config import load_config
from dgod_d2.errors import DGODError


def build_cfar(*overrides):
    return build_model(load_config(None, ["MODEL.META_ARCHITECTURE", "GaussianCFAR", *overrides]))


def test_false_alarm_rate_is_independent_of_clutter_statistics():
    model = build_cfar("DGOD.CFAR.FALSE_ALARM_RATE", 0.01)
    for mean, deviation in ((30, 5), (150, 25)):
        clutter = np.random.default_rng(0).normal(mean, deviation, (400, 400)).astype(np.float32)
        assert (model.compute_z_scores(clutter) > model.threshold).mean() == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("size", [60, 300])
def test_nearby_clusters_are_joined_and_small_clusters_are_dropped(size):
    image = torch.randint(20, 30, (3, size, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    image[:, 10:14, 20:26] = image[:, 10:14, 29:35] = image[:, 50:52, 50:52] = 250
    (output,) = build_cfar().eval()([{"image": image, "height": 2 * size, "width": 2 * size}])
    assert output["instances"].pred_boxes.tensor.tolist() == [[40, 20, 70, 28]]
    assert 0.5 < output["instances"].scores.item() < 1


def test_training_and_invalid_options_are_rejected():
    with pytest.raises(DGODError, match="--eval-only"):
        build_cfar().train()([])
    with pytest.raises(DGODError, match="GUARD_SIZE under CLUTTER_SIZE"):
        build_cfar("DGOD.CFAR.GUARD_SIZE", 201)
    with pytest.raises(DGODError, match="FALSE_ALARM_RATE must be in"):
        build_cfar("DGOD.CFAR.FALSE_ALARM_RATE", 0.5)
