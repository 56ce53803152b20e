import re

import pytest
import torch

from dgod_d2 import DGODTrainer, load_config
from dgod_d2.config import SCALING_RULES, flatten
from dgod_d2.workflows.run import train_model
from support.recipes import build_recipe_config

# Iteration counts whose batch size does not grow with the number of ranks.
UNSCALED = {"DGOD.FAST.COMPILE_MIN_ITER", "DGOD.COCOGAN.CLASSIFIER_ITER"}


def test_scaling_preserves_the_number_of_training_images():
    cfg = load_config(None, ["SOLVER.REFERENCE_WORLD_SIZE", 2, "SOLVER.CHECKPOINT_PERIOD", 1])
    cfg.freeze()
    scaled = DGODTrainer.auto_scale_workers(cfg, 8)
    original, scaled_values = dict(flatten(cfg)), dict(flatten(scaled))
    for section in ("SOLVER", "DGOD.OSGAN"):
        assert scaled_values[f"{section}.IMS_PER_BATCH"] == 4 * original[f"{section}.IMS_PER_BATCH"]
        assert 4 * scaled_values[f"{section}.MAX_ITER"] == original[f"{section}.MAX_ITER"]
    assert scaled_values["DGOD.EMA.DECAY"] == pytest.approx(0.999**4)
    assert scaled_values["DGOD.COCOGAN.SHEET_PERIOD"] == 125
    assert (scaled_values["SOLVER.CHECKPOINT_PERIOD"], scaled_values["TEST.EVAL_PERIOD"]) == (1, 0)
    assert DGODTrainer.auto_scale_workers(scaled, 8) == scaled


def test_every_iteration_count_has_a_scaling_rule():
    keys = {key for key, _ in flatten(load_config()) if re.fullmatch(r"DGOD\..*(ITERS?|PERIOD|IMS_PER_BATCH)", key)}
    assert keys - {f"{prefix}.{name}" for prefix, name in SCALING_RULES} == UNSCALED


@pytest.mark.slow
def test_stages_and_rounds_follow_the_scaled_schedule(dataset_overrides, tmp_path):
    train_model(
        build_recipe_config("small/progressive.yaml", dataset_overrides, tmp_path, {"SOLVER.REFERENCE_WORLD_SIZE": 2})
    )
    assert torch.load(tmp_path / "stages/transition/osgan.pth")["steps"] == 8
    # Saved before each round, halfway and at the end.
    assert sorted(torch.load(path)["iteration"] for path in tmp_path.glob("model_0*.pth")) == [3, 5, 7, 11]
