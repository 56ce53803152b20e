"""Shortened runs of every small recipe, so that the tests cover a new method once it ships one."""

from pathlib import Path

import torch

from dgod_d2 import load_config, model_zoo
from support.glyphs import COCOGAN_OVERRIDES
from support.tiny import build_run_arguments, flatten_overrides, have_equal_weights, load_final_checkpoint

SOURCE = "small/source.yaml"
RECIPES = sorted(f"small/{path.name}" for path in Path(model_zoo.get_config_file(SOURCE)).parent.glob("*.yaml"))
CLASSIFIERS = ["small/cocogan.yaml"]  # these read the `digits` fixture, through DETECTRON2_DATASETS
DETECTORS = [name for name in RECIPES if name not in CLASSIFIERS]
# Self-training's rounds start at iterations 2 and 4, so the checkpoint after iteration 2 is within a round.
SCHEDULE = {"SOLVER.MAX_ITER": 6, "SOLVER.CHECKPOINT_PERIOD": 3}


def build_recipe_arguments(name, dataset_overrides, directory, overrides=None):
    """Return the `dgod train` arguments that run the recipe `name` in `directory`."""
    overrides = SCHEDULE | (overrides or {})
    if name in CLASSIFIERS:
        return [
            "--config-file",
            name,
            *map(str, flatten_overrides(COCOGAN_OVERRIDES, {"OUTPUT_DIR": directory}, overrides)),
        ]
    return build_run_arguments(name, dataset_overrides, directory, overrides)


def build_recipe_config(name, dataset_overrides, directory, overrides=None):
    """Return the config of the same run."""
    return load_config(
        model_zoo.get_config_file(name), build_recipe_arguments(name, dataset_overrides, directory, overrides)[2:]
    )


def have_equal_final_weights(first, second):
    """Whether two run directories have equal final weights and EMA weights."""
    first, second = load_final_checkpoint(first), load_final_checkpoint(second)
    return all(have_equal_weights(first.get(key, {}), second.get(key, {})) for key in ("model", "ema"))


def read_saved_iteration(directory):
    """Return the iteration of the checkpoint that `last_checkpoint` names."""
    return torch.load(directory / (directory / "last_checkpoint").read_text())["iteration"]
