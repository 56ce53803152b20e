"""The names that stored files hold. `stored_keys.json` lists those of format 1; a missing one needs a migration."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml

from dgod_d2.config import flatten
from support.recipes import RECIPES

STORED_KEYS_PATH = Path(__file__).with_name("stored_keys.json")


def collect_stored_keys(run_directory):
    """Layer indices are replaced by N, and timm's own layer names are left out."""
    checkpoint = torch.load(run_directory / "model_final.pth")
    cfg = yaml.safe_load((run_directory / "config.yaml").read_text())
    hook_state = checkpoint["trainer"].get("hooks", {})
    weight_names = {re.sub(r"(?<=\.model\.).*", "*", name) for name in checkpoint["model"]}
    return {
        "config": sorted(key for key, _ in flatten(cfg["DGOD"], "DGOD.")),
        "checkpoint": sorted([*checkpoint, *(f"trainer.{key}" for key in checkpoint["trainer"])]),
        "model": sorted({re.sub(r"\.\d+\.", ".N.", name) for name in weight_names}),
        "hooks": sorted(f"{hook}.{key}" for hook, state in hook_state.items() for key in state),
    }


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_stores_the_keys_of_format_1(recipe, reference_run):
    stored_keys = json.loads(STORED_KEYS_PATH.read_text())
    expected = stored_keys["recipes"][recipe] | {"config": stored_keys["config"]}
    actual = collect_stored_keys(reference_run(recipe))
    assert actual["model"] == expected["model"]
    for kind in ("config", "checkpoint", "hooks"):
        assert set(expected[kind]) - set(actual[kind]) == set()
